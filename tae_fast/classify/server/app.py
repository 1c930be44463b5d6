"""The routes, and where each request is computed."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, Response

from tae_fast.classify.classifier import Classifier
from tae_fast.classify.server import limits, page, schema
from tae_fast.classify.server.answering import Answerer, answer_form, answer_json, refusal, respond
from tae_fast.classify.server.long_requests import SecondProcess

LONG_BODY_BYTES = 128 << 10  # Up to this size, a request holds the interpreter for some milliseconds at a time.
THREADS = 8  # A small request can still be slow, with evidence or an encoder, and must not hold up the others.
REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": schema.Refusal, "description": "The body is not JSON."},
    408: {"model": schema.Refusal, "description": f"The body took over {limits.BODY_SECONDS} seconds to arrive."},
    413: {
        "model": schema.Refusal,
        "description": f"The body holds over {limits.MAX_BODY_BYTES:,} bytes or {limits.MAX_TEXTS:,} texts.",
    },
    422: {"model": schema.Refusal, "description": "A field is wrong, or asks for what this model cannot give."},
}


def create_app(classifier: Classifier, backend: str) -> FastAPI:
    """The ASGI application that serves `classifier`, which was loaded with `backend`."""
    # FastAPI's own documentation pages would load their scripts from another host.
    app = FastAPI(title="tae-fast", version="1", docs_url=None, redoc_url=None)
    short_requests, long_requests = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(1)
    second_process = SecondProcess(classifier, backend)

    async def compute(answerer: Answerer, body: bytes) -> Response:
        loop = asyncio.get_running_loop()
        if len(body) > LONG_BODY_BYTES:
            return await loop.run_in_executor(long_requests, second_process.respond, answerer, body)
        return await loop.run_in_executor(short_requests, respond, classifier, answerer, body)

    # The route reads its body itself, to keep the limits while it comes. So FastAPI must be told the body's schema.
    question = {"required": True, "content": {"application/json": {"schema": schema.Question.model_json_schema()}}}

    @app.post("/predict", response_model=schema.Answers, responses=REFUSALS, openapi_extra={"requestBody": question})
    async def predict(request: Request) -> Response:
        """Gives each text its labels."""
        try:
            body = await limits.read_body(request, limits.MAX_BODY_BYTES, limits.TextCounter())
        except HTTPException as error:
            return limits.EarlyRefusal(refusal(error.status_code, error.detail))
        return await compute(answer_json, body)

    @app.get("/health")
    async def health() -> schema.Health:
        """Succeeds once the model can answer."""
        return schema.Health(status="ok")

    @app.get("/", include_in_schema=False)
    async def form() -> Response:
        return HTMLResponse(page.without_answer())

    @app.post("/", include_in_schema=False)
    async def submit(request: Request) -> Response:
        try:
            body = await limits.read_body(request, limits.MAX_FORM_BYTES)
        except HTTPException as error:
            return limits.EarlyRefusal(HTMLResponse(page.without_answer(problem=error.detail), error.status_code))
        return await compute(answer_form, body)

    return app
