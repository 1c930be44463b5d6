"""How much one request may ask for, and reading its body so that too much is refused before it has all come."""

from collections.abc import Callable

import anyio
from fastapi import HTTPException, Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

MAX_BODY_BYTES = 8 << 20  # This is over a million words. With evidence, they may take 2 GB of memory.
MAX_FORM_BYTES = 1 << 20  # The page is many times as large as its text, and a browser must lay it out.
MAX_TEXTS = 1000  # A larger batch is no faster for each text.
MAX_LABELS_PER_TEXT = 1000  # Evidence takes memory for each pair of a label and a word.
MAX_LABELS_PER_REQUEST = 100_000  # Without it, a few kilobytes could ask for an answer of a hundred megabytes.
BODY_SECONDS = 60  # A client that stops sending must not hold its memory, or keep the server from ending.
LINGER_SECONDS = 5  # For this long, the rest of a refused body is taken in and thrown away.


class TextCounter:
    """Refuses a JSON body with too many texts, from its first chunks.

    It counts the commas outside strings, which takes no parsing. That also stops a body with millions of keys or
    numbers. The count is high by the commas between the options, so the parser checks the exact number later.
    """

    SPARE_COMMAS = 8

    def __init__(self) -> None:
        self.commas = 0
        self.in_string = False
        self.unfinished_escape = b""

    def __call__(self, chunk: bytes) -> None:
        chunk = self.unfinished_escape + chunk
        if b"\\" in chunk:  # Without escaped backslashes and quotes, each quote begins or ends a string.
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        self.unfinished_escape = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')  # They lie inside and outside strings by turns.
        self.commas += b"".join(pieces[self.in_string :: 2]).count(b",")
        self.in_string ^= len(pieces) % 2 == 0
        if self.commas > MAX_TEXTS + self.SPARE_COMMAS:
            raise HTTPException(413, f"a request may hold at most {MAX_TEXTS:,} texts; send the rest in another")


async def read_body(request: Request, max_bytes: int, check: Callable[[bytes], None] | None = None) -> bytes:
    """The whole body, whether or not its length was announced. `check` sees each chunk as it comes."""

    def check_size(size: int) -> None:
        if size > max_bytes:
            raise HTTPException(413, f"the request's body may hold at most {max_bytes:,} bytes")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        with anyio.fail_after(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
                if check:
                    check(chunk)
    except TimeoutError:
        raise HTTPException(408, f"the request's body did not arrive within {BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise HTTPException(400, "the connection ended before the request's body did") from None
    return bytes(body)


class EarlyRefusal(Response):
    """Answers a request whose body may still be coming, and then closes the connection.

    Closing a socket with unread data resets it, and a client that is still sending would never see the answer. So the
    answer is sent whole, but is ended only once the client has finished, has left, or has had `LINGER_SECONDS`.
    """

    def __init__(self, answer: Response) -> None:
        super().__init__(answer.body, answer.status_code, {"connection": "close"}, answer.media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with anyio.move_on_after(LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})
