import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tae_fast.classify.data import words
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.data.words import split_words

ANY_SCRIPT = [
    ("U.S. oil-price, up 1,000!", ["u", "s", "oil", "price", "up", "1", "000"]),
    ("Cafe\u0301 CAFÉ \ufb01n \uff21", ["café", "café", "fin", "a"]),
    ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
    ("مرحبا Привет 한국어", ["مرحبا", "привет", "한국어"]),
    ("東京でGPUを。", ["東", "京", "で", "gpu", "を"]),
    ("ที่นี่", ["ที่", "นี่"]),
]


@pytest.mark.parametrize(
    "rules, text, expected",
    [
        *[(rules, *case) for rules in ("standard", "version-1") for case in ANY_SCRIPT],
        ("standard", "but\u00adter sta\u200btion \u200eo\u2060k\ufeff", ["butter", "station", "ok"]),
        ("standard", "C, C++11 and (C#), c#7", ["c", "c++", "11", "and", "c#", "c#", "7"]),
        ("standard", "salt+pepper bug#7 #tag 2+2 A+", ["salt", "pepper", "bug", "7", "tag", "2", "2", "a+"]),
        ("standard", "so😀😢 ✔\ufe0f👍🏽 🇩🇪🇫🇷 Acme™", ["so", "😀", "😢", "✔", "👍", "🇩🇪", "🇫🇷", "acme"]),
        ("standard", "half\ud83dof a\u00a0b\u3000c", ["half", "of", "a", "b", "c"]),
        *[("pairs", *case) for case in ANY_SCRIPT[:4]],
        ("pairs", "東京でGPUを。雪 ที่นี่", ["東", "東京", "京", "京で", "で", "gpu", "を", "雪", "ที่", "ที่นี่", "นี่"]),
        ("pairs", "北京。大学", ["北", "北京", "京", "大", "大学", "学"]),
        ("spaces", "北京 大学\u3000U.S. Node.js co\u00adop", ["北京", "大学", "u.s.", "node.js", "coop"]),
        ("version-1", "but\u00adter C++ 👨\u200d🔧 Straße", ["but", "ter", "c", "straße"]),
    ],
)
def test_words_in_any_script(rules, text, expected):
    assert split_words(text, rules) == expected
    assert Vocabulary([], rules=rules, limit=1).split(text) == (expected[:1], len(expected))


@pytest.mark.parametrize("rules", ["standard", "spaces"])
def test_upper_and_lower_case_meet(rules):
    pairs = [("STRASSE", "Straße"), ("İSTANBUL", "istanbul"), ("ISPARTA", "\u0131sparta"), ("ΟΔΟΣ ΜΑΪΟΣ", "οδός Μάιος")]
    letters = [letter for letter in map(chr, range(sys.maxunicode // 8)) if letter.upper() != letter.lower()]
    for one, other in pairs + [(letter.upper(), letter.lower()) for letter in letters if letter.isalpha()]:
        assert split_words(one, rules) == split_words(other, rules) != []


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.characters(max_codepoint=127)))
def test_the_shortcut_for_ascii_changes_nothing(text):
    assert split_words("é " + text) == ["é", *split_words(text)]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(st.sampled_from("aΣ.+#' \u00a0\u0301\u00ad™雪") | st.characters()))
def test_version_1_splits_piece_by_piece_as_it_did_the_whole_text(text):
    whole = words._word_pattern(words.RULES["version-1"]).findall(unicodedata.normalize("NFKC", text).lower())
    assert split_words(text, "version-1") == whole


@pytest.mark.parametrize("rules", words.RULES)
@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0301\uff9e", "\u0f73"])
def test_no_long_run_of_marks_reaches_the_quadratic_sort(rules, marks, monkeypatch):
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(words.unicodedata, "normalize", lambda *call: lengths.append(len(call[1])) or normalize(*call))
    assert split_words("a" + marks * 5000 + " end", rules)[-1] == "end"
    assert 0 < max(lengths) < 1000
