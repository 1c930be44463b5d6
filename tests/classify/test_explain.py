"""The page of `explain`, as a file and in a real browser."""

import os
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

from classify.paths import TINY
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import read_corpus
from tae_fast.classify.errors import TextsCut
from tae_fast.classify.scoring.calibration import Calibration
from tae_fast.classify.shading import PALEST

pytestmark = pytest.mark.xdist_group("explain")

CORPUS = read_corpus(TINY)
TEXT = "Fog and rain delayed our flight, and the rain stopped the match. Zqzq!"
MARKUP = "</style></div><script>document.title='ran'</script><img/src=x>{text}\"'&amp;<!--"
SMALL = {"embedding_dim": 16, "attention_dim": 4, "batch_size": 8, "progress": False, "device": "cpu"}
# Each word with its shade, as it is painted: the fill's opacity less that of the line below.
SHADES = """
const alpha = colour => Number(colour.match(/rgba?\\((.*?)\\)/)[1].split(',')[3] ?? 1);
return [...document.querySelectorAll('#text span')].map(word => {
  const style = getComputedStyle(word);
  return [word.textContent, alpha(style.backgroundColor) - alpha(style.boxShadow)];
})"""


@pytest.fixture(scope="module")
def model():
    labels = [[MARKUP if label == "sport" else label for label in each] for each in CORPUS.labels]
    return fit([f"{text} 東京" for text in CORPUS.texts], labels, topics=4, head="topic", epochs=6, **SMALL)


@pytest.fixture
def show(browser, tmp_path):
    def open_page(page):
        browser.get_log("browser")
        (tmp_path / "page.html").write_bytes(page.encode())
        browser.get((tmp_path / "page.html").as_uri())
        return lambda selector: browser.find_elements("css selector", selector)

    return open_page


def press(browser, *names):
    from selenium.webdriver import ActionChains, Keys

    ActionChains(browser).send_keys(*(getattr(Keys, name) for name in names)).perform()


def assert_shaded_by(browser, reading, values):
    words, shades = zip(*browser.execute_script(SHADES), strict=True)
    assert list(words) == [TEXT[start:end] for start, end in reading.spans]
    np.testing.assert_allclose(shades, values[reading.units] / np.abs(values).max(), atol=PALEST / 100)


def test_the_keyboard_picks_a_label_or_a_topic_to_shade_by(model, browser, show):
    [(labels, scores, evidence)] = model.predict([TEXT], evidence=True)
    reading, select = model.reading(TEXT, labels), show(model.explain(TEXT))
    assert reading.contributions.min() < 0 < reading.contributions.max()
    assert [each.text for each in select(".labels label bdi")] == labels
    assert [float(each.text) for each in select(".labels label small")] == pytest.approx(scores, abs=6e-4)
    assert [each.text for each in select("#text .unknown")][-1] == "Zqzq"
    press(browser, "TAB", "TAB")
    for contributions, words in zip(reading.contributions, evidence, strict=True):
        assert_shaded_by(browser, reading, contributions)
        listed = [each.text for each in select(".labels p:first-of-type a") if each.is_displayed()]
        assert listed == [word["text"] for word in words]
        press(browser, "DOWN")
    assert not select(".topics label")[0].is_displayed()
    select("#by-label")[0].click()
    press(browser, "RIGHT", "TAB")
    assert not select(".labels label")[0].is_displayed()
    for attention in reading.attention:
        assert_shaded_by(browser, reading, attention)
        press(browser, "DOWN")


def test_the_text_stands_once_as_written_and_stays_text(model, browser, show):
    text = f"\n  rain\r\n\t{MARKUP} 東京で ½ 👍🏽 Cafe\u0301\rgoal \u202egoal  \n"
    select = show(model.explain(text))
    assert browser.execute_script("return document.getElementById('text').textContent") == text
    assert browser.execute_script("return document.body.textContent").count(text) == 1
    assert MARKUP in [each.text for each in select("label bdi")]
    assert not select("script, img, link, [src], [style], [href]:not([href^='#'])")
    assert browser.title == "Why this label?"
    assert browser.get_log("browser") == []  # nothing was asked for that the policy refused


def test_the_policy_would_stop_markup_that_got_in(model, browser, show):
    select = show(model.explain(TEXT) + "<script>document.title='ran'</script><style>main{display:none}</style>")
    assert browser.title == "Why this label?"
    assert select("main")[0].is_displayed()


def test_each_paragraph_runs_in_its_own_direction(model, show):
    select = show(model.explain("rain fell\nגשם ירד"))
    rain, fell, first, second = (each.rect["x"] for each in select("#text span"))
    assert rain < fell < second < first


def test_a_long_text_with_many_topics_stays_small_and_a_listed_word_leads_to_its_place(browser, show):
    model = fit(CORPUS.texts, CORPUS.labels, topics=128, head="topic", epochs=2, **SMALL)
    text = "zqzq " * 3000 + "x" * 500 + " " + "\n ".join(CORPUS.texts)
    page = model.explain(text)
    assert len(page) < 750_000
    select = show(page)
    assert len(select(".topics input")) == 128
    assert browser.execute_script("return document.getElementById('text').textContent") == text
    assert len(select("#text p")) > 3  # a browser takes minutes to paint one long block
    link = select(".labels a")[0]
    link.click()
    assert select(":target")[0].text == link.text
    in_view = "const box = arguments[0].getBoundingClientRect(); return 0 <= box.top && box.bottom <= innerHeight"
    assert all(browser.execute_script(in_view, each) for each in (select(":target")[0], link))
    assert browser.execute_script("return scrollY > 0 && document.documentElement.scrollWidth <= innerWidth")


def test_every_label_that_reaches_the_threshold_is_listed():
    model = fit(["rain", "goal"] * 5, [list("abcdefg"), list("hijklmn")] * 5, topics=2, epochs=1, **SMALL)
    for threshold, count in (1e-9, 14), (1.0, 5):
        tuned = replace(model, description=model.description._replace(calibration=Calibration(threshold=threshold)))
        assert tuned.explain("rain").count('name="label"') == count


def test_a_long_word_is_shortened_between_glyphs():
    word = "x" * 39 + "e\u0323\u0301" + "x"
    model = fit([word, "goal"] * 10, ["long", "sport"] * 10, topics=2, epochs=4, **SMALL)
    assert f"<bdi>{word[:-1]}…</bdi>" in model.explain(word)


def test_an_encoders_pieces_are_shown_as_written_and_what_it_did_not_read_is_marked(tmp_path):
    from classify.test_encoders import save_encoder

    model = fit(CORPUS.texts, CORPUS.labels, encoder=save_encoder(tmp_path), topics=2, epochs=1, progress=False)
    text = "  RAIN <b> zzz" + " goal" * 30
    with pytest.warns(TextsCut):
        [shown] = re.findall(r'<div id="text".*?><p>(.*?)</p>', model.explain(text))
    assert unescape(re.sub("<.*?>", "", shown)) == text
    assert '">RAIN</span>' in shown
    assert 'unknown">zzz</span>' in shown
    assert shown.endswith(f'<span class="unread">{" goal" * 13}</span>')  # 24 pieces, of which 2 are markers


def test_the_command_replaces_a_file_only_when_asked_and_only_whole(cli, stored, tmp_path, monkeypatch):
    out = tmp_path / "page.html"
    out.write_text("mine")
    assert cli("explain", stored, "rain", "--out", out).refused(out, "--overwrite")
    assert cli("explain", stored, "...", "--out", out, "--overwrite").refused("no word")
    assert cli("explain", stored, "caf\udce9", "--out", out, "--overwrite").refused("not UTF-8")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert cli("explain", stored, "rain", "--out", out, "--overwrite").refused("No space")
    assert out.read_text() == "mine"
    assert sorted(os.listdir(tmp_path)) == ["page.html", "stored"]
    assert cli("explain", stored, "rain", "--out", out, "--overwrite").status == 0
    assert "Topic 2" in out.read_text("utf-8")
