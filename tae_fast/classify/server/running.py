"""Starts the server: opens the model and the port, and runs uvicorn in one process or in several."""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from tae_fast.classify.errors import SettingError
from tae_fast.classify.loading import load
from tae_fast.classify.server.app import create_app
from tae_fast.classify.server.limits import BODY_SECONDS

MODEL_VARIABLE = "TAE_FAST_SERVED_MODEL"  # uvicorn gives a worker no arguments, so they travel in its environment.
# A thread that waits for the interpreter gets it after this long. A short request waits several times, so beside a
# slower one, Python's default of 5 ms would add up to tens of milliseconds.
SWITCH_SECONDS = 0.0005
UVICORN_OPTIONS: dict[str, Any] = {
    "access_log": False,  # A client may put a text in an address.
    "http": "h11",  # The other parser, which uvicorn prefers where it is installed, has no limit on headers.
    "log_level": "warning",
    "timeout_graceful_shutdown": 2 * BODY_SECONDS,  # A client that never reads its answer is dropped in the end.
    "ws": "none",
}


def _open_app(folder: str, device: str | None, backend: str) -> FastAPI:
    classifier = load(folder, device, backend).frozen()
    sys.setswitchinterval(SWITCH_SECONDS)
    return create_app(classifier, backend)


def worker_app() -> FastAPI:
    """uvicorn calls this in each of several workers."""
    return _open_app(*json.loads(os.environ[MODEL_VARIABLE]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # A host that is no valid name raises TypeError.
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        message = f"cannot listen on {host} at port {port}: {cause}; give another {{}} or {{}}"
        raise SettingError(message, "port", "host") from None
    # Connections inherit this. Without it, an answer's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(folder: Path, host: str, port: int, workers: int, device: str | None, backend: str) -> None:
    """Answers requests until SIGTERM or Ctrl-C, and then finishes those in flight. Port 0 stands for any free one."""
    if not host:  # A socket would take it for every interface, and it is most likely an unset shell variable.
        raise SettingError("{} is empty; 0.0.0.0 stands for every interface", "host")
    model = str(folder), device, backend
    app = _open_app(*model)  # With several workers, this only reports a bad model before any of them starts.
    with _listen(host, port) as listener:
        # uvicorn raises the signal again once it has finished. Ending on request is a success.
        for ending in signal.SIGINT, signal.SIGTERM:
            signal.signal(ending, lambda *_: sys.exit(0))
        address = f"[{host}]" if ":" in host else host
        print(f"serving {folder} at http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        if workers == 1:
            uvicorn.Server(uvicorn.Config(app, **UVICORN_OPTIONS)).run([listener])
            return
        del app
        os.environ[MODEL_VARIABLE] = json.dumps(model)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // workers)))
        uvicorn.run(f"{__name__}:worker_app", factory=True, fd=listener.fileno(), workers=workers, **UVICORN_OPTIONS)
