"""A server's life: starting, failing to start, staying responsive, keeping texts out of its log, and ending."""

import json
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from classify.paths import STORED
from classify.server.serving import PATIENCE, answer_on, serving
from tae_fast.classify.server.app import LONG_BODY_BYTES, SHORT_THREADS

pytestmark = pytest.mark.xdist_group("server")

BODY = b'{"texts": ["rain"]}'
# A text that starts with "wait PATH" creates PATH and computes until it is removed. One with "fail" raises an error.
OBLIGING_MODEL = """
import pathlib
from tae_fast.classify import Classifier

def predict(self, texts, *arguments, predict=Classifier.predict, **options):
    if texts[0].startswith("wait"):
        (flag := pathlib.Path(texts[0].split()[1])).touch()
        while flag.exists():
            sum(range(10_000))
    if texts[0].startswith("fail"):
        raise KeyError(texts[0])
    return predict(self, texts, *arguments, **options)

Classifier.predict = predict
"""


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ask_to_wait(server, flag):
    body = json.dumps({"texts": [f"wait {flag}".ljust(LONG_BODY_BYTES)]}).encode()
    return server.begin(f"Content-Length: {len(body)}", body)


def test_long_requests_hold_up_neither_short_ones_nor_the_health_check(folder, tmp_path):
    flags = [tmp_path / str(number) for number in range(SHORT_THREADS + 2)]
    with serving(folder, before=OBLIGING_MODEL) as server:
        waiting = [ask_to_wait(server, flags[0])]
        try:
            wait_for(flags[0].exists)
            waiting += [ask_to_wait(server, flag) for flag in flags[1:]]
            for _ in range(3):
                assert server.client.get("/health").json() == {"status": "ok"}
                assert server.predict("rain").json()["answers"][0]["labels"][0] == "weather"
        finally:
            for flag in flags[: len(waiting)]:
                wait_for(flag.exists)
                flag.unlink()
        assert {answer_on(each)[0] for each in waiting} == {200}


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_requests_in_flight_and_takes_no_more(folder, tmp_path, ending):
    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with serving(folder, before=OBLIGING_MODEL) as server:
        uploading = server.begin(f"Content-Length: {len(BODY)}", BODY[:5])
        computing = ask_to_wait(server, flag := tmp_path / "flag")
        wait_for(flag.exists)
        server.process.send_signal(ending)
        wait_for(closed)
        flag.unlink()
        uploading.sendall(BODY[5:])
        assert answer_on(uploading)[0] == answer_on(computing)[0] == 200
        assert (server.process.stdout.read(), server.process.wait(PATIENCE)) == ("", 0)


def test_workers_answer_are_replaced_and_end_with_the_server(folder, server):
    def workers():
        return [each for each in parent.children() if "spawn_main" in " ".join(each.cmdline())]

    with serving(folder, "--workers", "2") as several:
        parent = psutil.Process(several.process.pid)
        assert several.predict("rain").json() == server.predict("rain").json()
        first, second = workers()
        first.kill()
        wait_for(lambda: not first.is_running())
        wait_for(lambda: len(workers()) == 2)
        uploading = several.begin(f"Content-Length: {len(BODY)}\r\nExpect: 100-continue")
        assert b" 100 " in uploading.recv(1024)  # A worker has taken the request.
        several.process.terminate()
        time.sleep(1)  # The workers are told within half a second.
        uploading.sendall(BODY)
        assert answer_on(uploading)[0] == 200
        assert several.process.wait(PATIENCE) == 0 and not second.is_running()


def test_no_text_reaches_the_log_whatever_goes_wrong(folder):
    with serving(folder, before=OBLIGING_MODEL) as server:
        secret = "zorbal"
        responses = [
            server.predict(secret),
            server.predict(f"fail {secret}"),
            server.client.post("/", data={"text": f"fail {secret}"}),
            server.client.post("/predict", json={"texts": secret}),
            server.client.post("/predict", content=f'{{"texts": ["{secret}'),
            server.client.get("/predict", params={"text": secret}),
        ]
        assert [each.status_code for each in responses] == [200, 500, 500, 422, 400, 405]
        assert not any(secret in each.text for each in responses)
        server.begin("Content-Length: 100", secret.encode()).close()
        assert answer_on(server.begin(secret))[0] == 400
        log = server.stop()
    assert secret not in log and log.count("KeyError in a request") == 2 and "ClientDisconnect" not in log


def test_a_client_that_stops_sending_is_dropped(folder):
    with serving(folder, before="from tae_fast.classify.server import limits; limits.BODY_SECONDS = 0.1") as server:
        status, answer = answer_on(server.begin("Content-Length: 100", b"{"))
    assert status == 408 and "did not arrive" in answer


@pytest.mark.parametrize("version", [1, 3, 4])
def test_serving_imports_no_torch(folder, version):
    report = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    with serving(folder if version == 4 else STORED / f"version-{version}", before=report) as server:
        assert server.predict("rain and snow", evidence=True).json()["answers"][0]["evidence"][0]
        assert "Topic 1" in server.client.post("/", data={"text": "rain"}).text
        assert server.stop() == "False\n"


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="other systems list sockets only for root")
def test_only_this_machine_can_connect_by_default(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_that_cannot_start_says_why(cli, folder, tmp_path, workers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert cli("serve", folder, "--port", port, "--workers", workers).refused(port, "in use", "--port")
        assert cli("serve", tmp_path, "--port", port, "--workers", workers).refused(tmp_path)
        assert cli("serve", folder, "--port", port, "--host", "").refused("--host is empty")
    assert cli("serve", folder, "--port", 65536).refused("65535")


@pytest.mark.parametrize("package", ["fastapi", "uvicorn"])
def test_a_missing_extra_is_named(cli, folder, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert cli("serve", folder).refused("`serve` extra", package)
