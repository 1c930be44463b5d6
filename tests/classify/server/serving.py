"""A real `tae-fast serve` process on the loopback address, for tests."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPResponse
from pathlib import Path
from typing import NamedTuple

import httpx

PATIENCE = 120  # seconds. It only ends a test that would hang.


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    client: httpx.Client

    def predict(self, *texts, **options):
        return self.client.post("/predict", json={"texts": texts, **options})

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def begin(self, header, start=b"", path="/predict"):
        """A connection on which a request has been begun."""
        connection = self.connect()
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode() + start)
        return connection

    def stop(self):
        """Everything that the server has written since it started."""
        self.process.terminate()
        log = self.process.stdout.read()
        assert self.process.wait(PATIENCE) == 0, log
        return log


def answer_on(connection):
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


@contextmanager
def serving(folder, *options, before=""):
    """`before` is code that runs in the server's process before it starts."""
    program = f"{before}\nimport runpy; runpy.run_module('tae_fast', run_name='__main__')"
    start = ["-c", program] if before else ["-m", "tae_fast"]
    command = [sys.executable, *start, "serve", Path(folder), "--port", "0", *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            line = run.stdout.readline()
            found = re.search(r"http://127\.0\.0\.1:(\d+)$", line)
            assert found, line + run.stdout.read()
            with httpx.Client(base_url=found[0], timeout=PATIENCE, trust_env=False) as client:
                yield Server(run, int(found[1]), client)
        finally:
            run.terminate()
