"""Serves a model folder from several processes, which share one copy of its weights. For Linux.

python examples/serve.py FOLDER [PORT]
curl --data-binary "Fog delayed our flight" http://127.0.0.1:8000
"""

import json
import multiprocessing
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

from tae_fast.classify import load

LONGEST = 1 << 24  # bytes
model = load(sys.argv[1], device="cpu").frozen()  # before the fork


class Tagger(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LONGEST:
            return self.send_error(400, f"send a text of at most {LONGEST} bytes, with its Content-Length")
        [answer] = model.predict([self.rfile.read(int(length)).decode(errors="replace")])
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer._asdict()).encode())


def work(server: HTTPServer) -> None:
    torch.set_num_threads(1)  # a core for each worker
    server.serve_forever()


server = HTTPServer(("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 8000), Tagger)
for _ in range(os.cpu_count() or 1):
    multiprocessing.get_context("fork").Process(target=work, args=(server,), daemon=True).start()
signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # which ends the workers too
print(f"http://127.0.0.1:{server.server_port}", flush=True)
signal.pause()
