"""One prediction as JSON, in the form that the `predict` command writes and the server sends."""

import json
from json.encoder import encode_basestring_ascii as _quote
from typing import Any

from tae_fast.classify.classifier import Classifier, Explained, Prediction

format_score = "{:.6}".format  # A float32 has no more digits worth writing.
_encode = json.JSONEncoder(default=str).encode  # An id from Parquet may be a date or a decimal.


def json_answer(prediction: Prediction | Explained, classifier: Classifier, identifier: Any = None) -> str:
    """A JSON object on one line, with "labels" and "scores", and with "id", "names" and "evidence" where they exist."""
    # The object is put together by hand, since `json.dumps` is slower and writes seventeen digits of each score.
    fields = [] if identifier is None else [f'"id": {_encode(identifier)}']
    fields.append(f'"labels": [{", ".join(map(_quote, prediction.labels))}]')
    if classifier.label_names:
        fields.append(f'"names": [{", ".join(map(_quote, map(classifier.name_of, prediction.labels)))}]')
    fields.append(f'"scores": [{", ".join(map(format_score, prediction.scores))}]')
    if isinstance(prediction, Explained):
        fields.append(f'"evidence": {_encode(prediction.evidence)}')
    return f"{{{', '.join(fields)}}}"
