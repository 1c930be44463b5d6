"""What a running server answers, and what it refuses."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from classify.server.serving import PATIENCE, answer_on
from tae_fast.classify.server import limits, schema

pytestmark = pytest.mark.xdist_group("server")

TEXTS = ["Fog and rain delayed our flight", "", 'A late "goal", café 東京 👍🏽 \\']


@pytest.mark.parametrize(
    "options, flags",
    [
        ({}, []),
        ({"top_k": 5, "threshold": None, "evidence": False}, ["--top-k", 5]),
        ({"top_k": 2, "evidence": True}, ["--top-k", 2, "--evidence"]),
        ({"threshold": "auto"}, ["--threshold", "auto"]),
        ({"threshold": 1}, ["--threshold", 1]),
        ({"threshold": "precision=0", "top_k": 3}, ["--threshold", "precision=0", "--top-k", 3]),
        ({"threshold": 0.2, "top_k": 2**40}, ["--threshold", 0.2]),
    ],
)
def test_each_answer_is_what_predict_writes(server, folder, cli, tmp_path, options, flags):
    (file := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    written = [json.loads(line) for line in cli("predict", folder, file, *flags).out.splitlines()]
    response = server.predict(*TEXTS, **options)
    assert response.json() == {"answers": written} and len(written) == len(TEXTS)
    assert schema.Answers.model_validate_json(response.text).model_dump(exclude_unset=True) == response.json()


def test_a_threshold_gives_every_label_that_reaches_it(server):
    [ranking] = server.predict("rain", top_k=200).json()["answers"]
    threshold = (ranking["scores"][99] + ranking["scores"][199]) / 2
    [answer] = server.predict("rain", threshold=threshold, evidence=True).json()["answers"]
    assert answer["labels"] == ranking["labels"][: sum(score > threshold for score in ranking["scores"])]
    assert len(answer["evidence"]) >= 100


def test_a_body_is_json_whatever_its_client_calls_it(server):
    expected = server.predict("rain").json()
    assert expected["answers"][0]["names"][0] == "Rain & shine"
    for body in b'{"texts": ["rain"]}', b'\xef\xbb\xbf{"texts": ["rain"]}\r\n', iter([b'{"texts": ["ra', b'in"]}']):
        form = {"content-type": "application/x-www-form-urlencoded"}  # what `curl -d` says
        assert server.client.post("/predict", content=body, headers=form).json() == expected
    assert server.predict().json() == {"answers": []}


def test_many_clients_each_get_their_own_answer(server):
    texts = [f"{word} " * count for word in ("rain", "goal", "flight", "zq") for count in (1, 3, 50, 50_000)]
    alone = [server.predict(text, evidence=True).json() for text in texts]
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lambda text: server.predict(text, evidence=True).json(), texts * 4)) == alone * 4


@pytest.mark.parametrize(
    "body, status, cause",
    [
        (b"", 400, "Invalid JSON"),
        (b"Fog delayed our flight", 400, "Invalid JSON"),
        (b'{"texts": ["caf\xe9"]}', 400, "unicode"),
        (b'{"texts": ["\\ud83d"]}', 400, "hex escape"),
        (b"[" * 100_000, 400, "recursion"),
        (b'["rain"]', 422, "body: Input should be an object"),
        (b"{}", 422, "texts: Field required"),
        (b'{"text": "rain"}', 422, "text: Extra inputs"),
        (b'{"texts": "rain"}', 422, "texts: Input should be a valid array"),
        (b'{"texts": ["rain", ["fog"]]}', 422, "texts[1]: Input should be a valid string"),
        (b'{"texts": [null]}', 422, "texts[0]"),
        (b'{"texts": [], "top_k": 0}', 422, "top_k"),
        (b'{"texts": [], "top_k": true}', 422, "top_k"),
        (b'{"texts": [], "threshold": NaN}', 422, "threshold"),
        (b'{"texts": [], "threshold": "best"}', 422, "auto"),
        (b'{"texts": [], "threshold": "precision=80"}', 422, "from 0 to 1"),
        (b'{"texts": [], "threshold": "precision=0.99"}', 422, "precision of at most"),
        (b'{"texts": [], "evidence": "yes"}', 422, "evidence"),
        (b'{"texts": ["rain"], "threshold": 0}', 422, "top_k of at most 1000"),
        (json.dumps({"texts": ["rain"] * 1000, "top_k": 101}).encode(), 422, "top_k of at most 100,"),
        (json.dumps({"texts": ["rain"] * 1001}).encode(), 413, "at most 1000"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_request_is_told_the_cause(server, body, status, cause):
    response = server.client.post("/predict", content=body)
    assert response.status_code == status and cause in response.json()["detail"]


def test_a_request_at_the_limits_is_answered(server):
    texts = ['rain, "fog", \\'] * limits.MAX_TEXTS
    body = json.dumps({"texts": texts, "top_k": 1, "threshold": 0, "evidence": False}).ljust(limits.MAX_BODY_BYTES)
    assert len(server.client.post("/predict", content=body).json()["answers"]) == limits.MAX_TEXTS


def chunk(content):
    return b"%x\r\n%s\r\n" % (len(content), content)


@pytest.mark.parametrize(
    "path, header, start, cause",
    [
        ("/predict", f"Content-Length: {limits.MAX_BODY_BYTES + 1}", b"", "8,388,608 bytes"),
        ("/predict", "Transfer-Encoding: chunked", chunk(b" " * (limits.MAX_BODY_BYTES + 1)), "8,388,608 bytes"),
        ("/predict", "Content-Length: 1000000", b'{"texts": [' + b'"a",' * 1100, "1,000 texts"),
        ("/predict", "Transfer-Encoding: chunked", chunk(b'{"texts": [') + chunk(b'"a",') * 1100, "1,000 texts"),
        ("/", f"Content-Length: {limits.MAX_FORM_BYTES + 1}", b"text=", "1,048,576 bytes"),
    ],
    ids=["announced", "chunked", "texts", "chunked texts", "form"],
)
def test_too_much_is_refused_while_the_body_is_unfinished(server, path, header, start, cause):
    status, answer = answer_on(server.begin(header, start, path))
    assert status == 413 and cause in answer


def test_a_client_that_sends_everything_before_it_reads_still_sees_the_refusal(server):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", "/predict", b" " * (3 * limits.MAX_BODY_BYTES))
    assert connection.getresponse().status == 413
    connection.close()


@given(st.lists(st.text('\\",a', max_size=6), min_size=1), st.integers(1, 9))
def test_texts_are_counted_wherever_the_chunks_end(texts, size):
    body, counter = json.dumps({"texts": texts}).encode(), limits.TextCounter()
    for start in range(0, len(body), size):
        counter(body[start : start + size])
    assert counter.commas == len(texts) - 1
    with pytest.raises(HTTPException):
        counter(b"," * 2 * limits.MAX_TEXTS)


def test_the_schema_types_the_request_and_the_answers(server):
    document = server.client.get("/openapi.json").json()
    route, classes = document["paths"]["/predict"]["post"], document["components"]["schemas"]
    question = route["requestBody"]["content"]["application/json"]["schema"]
    assert list(question["properties"]) == ["texts", "top_k", "threshold", "evidence"]
    assert question["required"] == ["texts"] and question["properties"]["texts"]["maxItems"] == limits.MAX_TEXTS
    kinds = {
        status: each["content"]["application/json"]["schema"]["$ref"] for status, each in route["responses"].items()
    }
    assert kinds["200"].endswith("/Answers") and kinds["413"].endswith("/Refusal")
    assert classes["Answer"]["required"] == ["labels", "scores"] and "weight" in classes["Word"]["properties"]
    assert [server.client.get(path).status_code for path in ("/health", "/docs", "/redoc")] == [200, 404, 404]
