import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classify.paths import STORED
from tae_fast.classify.data import words
from tae_fast.classify.data.vocabulary import Vocabulary
from tae_fast.classify.data.words import locate_words, split_words
from tae_fast.classify.storage.reading import read_manifest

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


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.sampled_from("aZ?+# \x1c\u00a0\u0301é雪\ud83d") | st.characters(), max_size=20))
def test_the_shortcut_for_mostly_ascii_changes_nothing(text):
    alone, plain = split_words(f"é é é é {text}", "pairs")[4:], ["ab"] * 300
    assert split_words(" ".join([*plain, text]), "pairs") == plain + alone
    assert split_words(" ".join([text, *plain]), "pairs") == alone + plain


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


SPELLINGS = [
    ("مَرْحَبًا", "مرحبا"),
    ("مـــرحـبا", "مرحبا"),
    ("أحمد إلى ٱلله", "احمد الى الله"),
    ("هٰذا", "هذا"),
    ("کتاب علی ۱۲", "كتاب علي 12"),
    ("שָׁלוֹם בְּרֵאשִׁ֖ית", "שלום בראשית"),
    ("\u05f0\u05f2", "\u05d5\u05d5\u05d9\u05d9"),
    ("ܫܠܵܡܵܐ", "ܫܠܡܐ"),
    ("пи\u0301ли", "пили"),
    ("か\u309bハ\u309c", "がパ"),
    ("caf&eacute; CAF&#201; caf&#xe9; caf&amp;eacute;", "café café café café"),
    ("R&amp;D&nbsp;but&shy;ter it&#39;s &lt;b&gt;", "R&D butter it's <b>"),
    ("C&#43;&#43; &#26481;&#20140;", "C++ 東京"),
]


@pytest.mark.parametrize("rules", ["standard", "pairs", "spaces"])
@pytest.mark.parametrize("one, other", SPELLINGS)
def test_spellings_meet_but_not_in_a_stored_model(rules, one, other):
    assert split_words(one, rules) == split_words(other, rules) != []
    assert split_words(one, f"version-3-{rules}") != split_words(other, f"version-3-{rules}")


@pytest.mark.parametrize("one, other", [("سئل", "سيل"), ("ќ", "к"), ("й", "и"), ("कि", "क"), ("が", "か"), ("ñ", "n")])
def test_a_mark_that_makes_another_letter_stays(one, other):
    assert split_words(one) != split_words(other)


def test_an_ampersand_that_begins_no_reference_is_text():
    assert split_words("AT&T; a?b=1&copy=2 &nothing;") == ["at", "t", "a", "b", "1", "copy", "2", "nothing"]


@pytest.mark.parametrize("mark", ["ー", "ｰ", "〆", "〱"])
def test_a_japanese_mark_of_no_one_script_is_a_character_like_the_others(mark):
    read = words.normalize(mark)
    assert split_words(f"バ{mark}DNS", "pairs") == ["バ", f"バ{read}", read, "dns"]
    assert split_words(f"バ{mark}DNS", "version-3-pairs") == ["バ", f"{read}dns"]


FAMILY = "👨\u200d👩\u200d👧"


@pytest.mark.parametrize(
    "text, written",
    [
        (f"a{FAMILY}👍🏽✔\ufe0f🇩🇪", ["a", FAMILY, FAMILY, FAMILY, "👍🏽", "✔\ufe0f", "🇩🇪"]),
        ("น้ำ", ["น้ำ", "น้ำ"]),
        ("ខ្មែរ", ["ខ្មែ", "ខ្មែ", "រ"]),
        ("မန္တ", ["မ", "န္တ", "န္တ"]),
        ("مـرْحَبًا، ｻｰ", ["مـرْحَبًا", "ｻ", "ｰ"]),
        ("&eacute;t&eacute; &amp; &amp;foo; e&#769;&lt;x", ["&eacute;t&eacute;", "foo", "e&#769;", "x"]),
        ("&#1;a &#128077;&#127997;", ["a", "&#128077;&#127997;"]),
    ],
)
def test_a_span_never_cuts_a_glyph_or_a_reference(text, written):
    assert [text[start:end] for start, end in locate_words(text)] == written


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"a;& é雪\u0301\u200d😀🏽ำ\u0640", "&amp;", "&#233;", "&fjlig;", "&#1;", "amp;", "&no;"]))
)
def test_each_word_is_found_among_references(parts):
    text = "".join(parts)
    for word, (start, end) in zip(split_words(text), locate_words(text), strict=True):
        assert word in split_words(text[start:end])


def test_a_stored_model_keeps_its_word_rules():
    assert [read_manifest(STORED / f"version-{version}" / "model.json")["settings"]["words"] for version in "123"] == [
        "version-1",
        "version-3-standard",
        "version-3-pairs",
    ]
