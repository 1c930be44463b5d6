"""A server's life: starting, failing to start, staying responsive, keeping texts out of its log, and ending."""

import json
import select
import shutil
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from classify.paths import STORED
from classify.server.serving import PATIENCE, answer_on, serving
from tae_fast.classify.server.app import LONG_BODY_BYTES, THREADS

pytestmark = pytest.mark.xdist_group("server")

BODY = b'{"texts": ["rain"]}'
LONG_TEXT = "rain and fog " * (LONG_BODY_BYTES // 10)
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


def send(server, text):
    body = json.dumps({"texts": [text]}).encode()
    return server.begin(f"Content-Length: {len(body)}", body)


def second_process(server):
    assert server.predict(LONG_TEXT).status_code == 200
    [child] = psutil.Process(server.process.pid).children()
    return child


@contextmanager
def paused(process):
    """A long request then lasts for as long as the test needs."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_slow_requests_hold_up_neither_short_ones_nor_the_health_check(folder, tmp_path):
    with serving(folder, before=OBLIGING_MODEL) as server:
        with paused(second_process(server)):
            waiting = [send(server, LONG_TEXT) for _ in range(THREADS + 1)]
            waiting.append(send(server, f"wait {(flag := tmp_path / 'flag')}"))
            wait_for(flag.exists)
            try:
                for _ in range(3):
                    assert server.client.get("/health").json() == {"status": "ok"}
                    assert server.predict("rain").json()["answers"][0]["labels"][0] == "weather"
            finally:
                flag.unlink()  # Otherwise a failure would leave the server computing for ever.
            assert not select.select(waiting[:-1], [], [], 0)[0]
        assert {answer_on(each)[0] for each in waiting} == {200}


def test_long_requests_get_the_same_model_even_if_its_folder_is_gone_or_their_process_is_killed(folder, tmp_path):
    with serving(copy := shutil.copytree(folder, tmp_path / "model")) as server:
        shutil.rmtree(copy)
        expected = server.predict("rain", evidence=True).json()
        (child := second_process(server)).suspend()
        doomed = send(server, LONG_TEXT)
        assert server.predict("rain").status_code == 200
        child.kill()
        assert answer_on(doomed)[0] in (200, 500)  # It succeeds only if it had not yet been handed on.
        assert server.predict("rain".ljust(LONG_BODY_BYTES), evidence=True).json() == expected
        assert "top_k" in server.predict(LONG_TEXT, top_k=0).json()["detail"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_requests_in_flight_and_takes_no_more(folder, ending):
    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with serving(folder) as server:
        with paused(child := second_process(server)):
            uploading, computing = server.begin(f"Content-Length: {len(BODY)}", BODY[:5]), send(server, LONG_TEXT)
            assert server.predict("rain").status_code == 200  # By now the server has seen the other two.
            server.process.send_signal(ending)
            child.terminate()  # systemd signals every process of a service.
            wait_for(closed)
        uploading.sendall(BODY[5:])
        assert answer_on(uploading)[0] == answer_on(computing)[0] == 200
        # The log ends only once both processes have.
        assert (server.process.stdout.read(), server.process.wait(PATIENCE)) == ("", 0)


def test_workers_answer_are_replaced_and_end_with_the_server(folder, server):
    def workers():
        return [each for each in parent.children() if "spawn_main" in " ".join(each.cmdline())]

    with serving(folder, "--workers", "2") as several:
        parent = psutil.Process(several.process.pid)
        assert several.predict("rain").json() == server.predict("rain").json()
        assert several.predict(LONG_TEXT).json() == server.predict(LONG_TEXT).json()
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
        assert "libtorch" not in str(second_process(server).memory_maps())
        assert server.stop().splitlines()[-1] == "False"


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
