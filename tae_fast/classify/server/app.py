"""The routes, and the threads in which they compute."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response

from tae_fast.classify.answers import json_answer
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.errors import InputError
from tae_fast.classify.server import limits, page, schema

LONG_BODY_BYTES = 32 << 10  # Up to this size, the default model answers within a few milliseconds.
SHORT_THREADS = 4  # A small request can still be slow, with evidence or an encoder, and must not hold up the others.
LONG_THREADS = 2  # More would only take memory, and the interpreter's time from the short requests.
USUAL_LABELS = 16  # Few texts have this many labels at a threshold, and ranking more would slow every request.
REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": schema.Refusal, "description": "The body is not JSON."},
    408: {"model": schema.Refusal, "description": f"The body took over {limits.BODY_SECONDS} seconds to arrive."},
    413: {
        "model": schema.Refusal,
        "description": f"The body holds over {limits.MAX_BODY_BYTES:,} bytes or {limits.MAX_TEXTS:,} texts.",
    },
    422: {"model": schema.Refusal, "description": "A field is wrong, or asks for what this model cannot give."},
}

logger = logging.getLogger("uvicorn.error")


def _predict(classifier: Classifier, question: schema.Question) -> list[Any]:
    """The predictions, unless they hold too many labels. A threshold's count is known only by ranking the labels."""
    texts, top_k, threshold = question.texts, question.top_k, question.threshold
    if top_k is None and threshold is None:
        return classifier.predict(texts, evidence=question.evidence)
    allowed = min(limits.MAX_LABELS_PER_TEXT, limits.MAX_LABELS_PER_REQUEST // max(len(texts), 1))
    if top_k is not None and top_k <= allowed:
        return classifier.predict(texts, top_k, threshold, evidence=question.evidence)
    predictions = classifier.predict(texts, USUAL_LABELS, threshold, evidence=question.evidence)
    if all(len(each.labels) < USUAL_LABELS for each in predictions):
        return predictions
    most = max(len(each.labels) for each in classifier.predict(texts, allowed + 1, threshold))
    if most > allowed:
        raise InputError(
            f"an answer may hold {limits.MAX_LABELS_PER_TEXT:,} labels for a text and "
            f"{limits.MAX_LABELS_PER_REQUEST:,} in all; give a top_k of at most {allowed}, or a higher threshold"
        )
    return classifier.predict(texts, most, threshold, evidence=question.evidence)


def _answer_json(classifier: Classifier, body: bytes) -> Response:
    answers = ", ".join(json_answer(each, classifier) for each in _predict(classifier, schema.parse(body)))
    return Response(f'{{"answers": [{answers}]}}', media_type="application/json")


def _answer_form(classifier: Classifier, body: bytes) -> Response:
    text = page.submitted_text(body)
    try:
        return HTMLResponse(page.with_answer(classifier, text), headers={"cache-control": "no-store"})
    except InputError as error:
        return HTMLResponse(page.without_answer(text, str(error)), 422, {"cache-control": "no-store"})


def create_app(classifier: Classifier) -> FastAPI:
    """The ASGI application that serves `classifier`."""
    # FastAPI's own documentation pages would load their scripts from another host.
    app = FastAPI(title="tae-fast", version="1", docs_url=None, redoc_url=None)
    short_requests, long_requests = ThreadPoolExecutor(SHORT_THREADS), ThreadPoolExecutor(LONG_THREADS)

    async def compute(answer: Callable[[Classifier, bytes], Response], body: bytes) -> Response:
        """Long requests queue for threads of their own, so they hold up neither the event loop nor short requests."""
        threads = long_requests if len(body) > LONG_BODY_BYTES else short_requests
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, answer, classifier, body)
        except HTTPException:
            raise
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        except Exception as error:  # Its message may quote the text, so only its type and its place are logged.
            logger.error("%s in a request\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            raise HTTPException(500, f"the server failed with {type(error).__name__}") from None

    # The route reads its body itself, to keep the limits while it comes. So FastAPI must be told the body's schema.
    question = {"required": True, "content": {"application/json": {"schema": schema.Question.model_json_schema()}}}

    @app.post("/predict", response_model=schema.Answers, responses=REFUSALS, openapi_extra={"requestBody": question})
    async def predict(request: Request) -> Response:
        """Gives each text its labels."""
        try:
            body = await limits.read_body(request, limits.MAX_BODY_BYTES, limits.TextCounter())
        except HTTPException as error:
            return limits.EarlyRefusal(JSONResponse({"detail": error.detail}, error.status_code))
        return await compute(_answer_json, body)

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
        return await compute(_answer_form, body)

    return app
