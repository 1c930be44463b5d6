"""Answers long requests in a second process.

A thread would not do. Splitting megabytes of text holds Python's global interpreter lock for up to a second at a
time, and no other request of that process, not even a health check, moves meanwhile.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from fastapi.responses import Response

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.loading import restore
from tae_fast.classify.server.answering import Answerer, failure, respond


class SecondProcess:
    """Starts with the first long request, and ends when its pipe closes with the server. Call it from one thread."""

    def __init__(self, classifier: Classifier, backend: str) -> None:
        self.classifier, self.backend = classifier, backend
        self.process: Any = None

    def _send(self, message: object) -> None:
        pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
        self.process.stdin.flush()

    def _start(self) -> None:
        """The model goes through the pipe, since its folder may hold another by now."""
        program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import work; work()"
        self.process = subprocess.Popen(
            [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        classifier = self.classifier
        self._send((classifier.description, dict(classifier.scorer.weights()), classifier.device, self.backend))

    def respond(self, answerer: Answerer, body: bytes) -> Response:
        try:
            if self.process is None or self.process.poll() is not None:
                self._start()
            self._send((answerer, body))
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # The system may have killed it for its memory.
            if self.process:
                self.process.kill()
                self.process.wait()
            return failure(error)


def work() -> None:
    """The second process's side of the pipes."""
    # A service manager may signal every process at once, and this one must still finish the server's requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests, responses = sys.stdin.buffer, os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not get into the pipe.
    with suppress(EOFError, BrokenPipeError), open(responses, "wb") as pipe:
        classifier = restore(*pickle.load(requests))
        while True:
            pickle.dump(respond(classifier, *pickle.load(requests)), pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
