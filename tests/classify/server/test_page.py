"""The server's page, in a real browser."""

import pytest

from classify.paths import TINY
from classify.server.serving import PATIENCE, serving
from tae_fast.classify import fit
from tae_fast.classify.data.corpus import read_corpus

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture
def submit(browser):
    from selenium.webdriver.support.wait import WebDriverWait

    def select(selector):
        return browser.find_elements("css selector", selector)

    def paste_and_send(server, text):
        browser.get_log("browser")
        browser.get(f"http://127.0.0.1:{server.port}/")
        browser.execute_script("arguments[0].value = arguments[1]", select("textarea")[0], text)
        select("button")[0].click()
        loaded = "return document.readyState == 'complete' && document.querySelector('aside, [role=alert]')"
        WebDriverWait(browser, PATIENCE, 0.05).until(lambda _: browser.execute_script(loaded))
        return select

    return paste_and_send


def test_a_pasted_text_gets_its_labels_by_name_with_their_scores_and_words(server, submit):
    text = "Fog and rain delayed our flight"
    [answer], select = server.predict(text, evidence=True).json()["answers"], submit(server, text)
    assert [each.text for each in select(".labels label bdi")][:5] == answer["names"]
    assert [float(each.text) for each in select(".labels label small")][:5] == pytest.approx(answer["scores"], abs=6e-4)
    place = answer["labels"].index("weather")
    (row := select(".labels label")[place]).click()
    assert row.text.splitlines()[:2] == ["Rain & shine", "weather"]
    listed = [each.text for each in select(".labels p:first-of-type a") if each.is_displayed()]
    assert listed == [word["text"] for word in answer["evidence"][place]] != []


def test_texts_and_names_stay_text_and_nothing_is_loaded(server, browser, submit):
    text = (
        "\n a late goal </textarea><script>document.title='ran'</script>\n<img src=x> &amp; 1+1=2 100% {text} 東京 👍🏽"
    )
    select = submit(server, text)
    assert select("textarea")[0].get_property("value") == select("#text")[0].get_property("textContent") == text
    assert any(each.text.startswith("<img src=x><script>") for each in select("label bdi"))
    assert not select("script, img, link, [src], [style], [href]:not([href^='#'])")
    assert browser.title == "Label a text"
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_a_text_without_an_answer_is_told_why_and_is_kept(server, submit):
    select = submit(server, "...")
    assert "no word" in select("[role=alert]")[0].text
    assert select("textarea")[0].get_property("value") == "..."


def test_a_network_without_topics_lists_its_labels_and_refuses_evidence(submit, tmp_path):
    corpus = read_corpus(TINY)
    fit(corpus.texts, corpus.labels, model="xmlcnn", embedding_dim=8, epochs=1, progress=False).save(tmp_path / "cnn")
    with serving(tmp_path / "cnn", "--device", "cpu") as server:
        shown = [each.text for each in submit(server, "rain")(".row bdi")]
        assert shown[:5] == server.predict("rain").json()["answers"][0]["labels"]
        assert server.predict("rain".ljust(1 << 18)).json() == server.predict("rain").json()
        refusal = server.predict("rain", evidence=True)
    assert refusal.status_code == 422 and "no topics" in refusal.json()["detail"]
