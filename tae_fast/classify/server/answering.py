"""From a request's whole body to its response. This is the part that computes, away from the event loop."""

import logging
import traceback
from collections.abc import Callable
from typing import Any

from fastapi import HTTPException
from fastapi.responses import HTMLResponse, JSONResponse, Response

from tae_fast.classify.answers import json_answer
from tae_fast.classify.classifier import Classifier
from tae_fast.classify.errors import InputError
from tae_fast.classify.server import limits, page, schema

USUAL_LABELS = 16  # Few texts have this many labels at a threshold, and ranking more would slow every request.
Answerer = Callable[[Classifier, bytes], Response]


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


def answer_json(classifier: Classifier, body: bytes) -> Response:
    answers = ", ".join(json_answer(each, classifier) for each in _predict(classifier, schema.parse(body)))
    return Response(f'{{"answers": [{answers}]}}', media_type="application/json")


def answer_form(classifier: Classifier, body: bytes) -> Response:
    text = page.submitted_text(body)
    try:
        return HTMLResponse(page.with_answer(classifier, text), headers={"cache-control": "no-store"})
    except InputError as error:
        return HTMLResponse(page.without_answer(text, str(error)), 422, {"cache-control": "no-store"})


def refusal(status: int, cause: str) -> Response:
    return JSONResponse({"detail": cause}, status)


def failure(error: Exception) -> Response:
    """An error's message may quote the text, so only its type and its place are logged."""
    kind, place = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__name__).error("%s in a request\n%s", kind, place)
    return refusal(500, f"the server failed with {kind}")


def respond(classifier: Classifier, answerer: Answerer, body: bytes) -> Response:
    """What `answerer` makes of the body. Any error becomes a response, so that uvicorn has none to log."""
    try:
        return answerer(classifier, body)
    except HTTPException as error:
        return refusal(error.status_code, error.detail)
    except InputError as error:
        return refusal(422, str(error))
    except Exception as error:
        return failure(error)
