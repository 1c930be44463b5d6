"""What `POST /predict` takes and gives. /openapi.json is made of these classes, and shows their docstrings."""

from codecs import BOM_UTF8
from typing import Annotated

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tae_fast.classify.server.limits import MAX_TEXTS

Score = Annotated[float, Field(ge=0, le=1)]
TunedThreshold = Annotated[str, Field(pattern=r"^(auto|precision=[0-9.]{1,20})$")]


class Question(BaseModel):
    """The texts to label, and which of their labels to give."""

    model_config = ConfigDict(strict=True, extra="forbid")

    texts: list[str] = Field(max_length=MAX_TEXTS)
    top_k: int | None = Field(
        None, ge=1, description="The most labels for a text. Without a threshold it is 5, or 1 if each text has one."
    )
    threshold: Score | TunedThreshold | None = Field(
        None, description='Gives the labels that reach this: a score, "auto" for the best F1, or "precision=0.8".'
    )
    evidence: bool = Field(False, description="Adds the words behind each label.")


class Word(BaseModel):
    """A word that speaks for a label."""

    text: str
    start: int = Field(description="The word's place in its text, in Unicode code points.")
    end: int
    weight: float = Field(description="What the word adds to the label's logit.")


class Answer(BaseModel):
    """The labels of one text, the likeliest first. Each other list has an entry for each label."""

    labels: list[str]
    names: list[str] = Field(default_factory=list, description="Present if the model was trained with label names.")
    scores: list[Score]
    evidence: list[list[Word]] = Field(default_factory=list, description="Present if it was asked for.")


class Answers(BaseModel):
    """An answer for each text, in their order."""

    answers: list[Answer]


class Health(BaseModel):
    status: str


class Refusal(BaseModel):
    """Why a request was not answered."""

    detail: str


def parse(body: bytes) -> Question:
    """Refuses a malformed body with its first few mistakes. The message quotes no text."""
    try:
        return Question.model_validate_json(body.removeprefix(BOM_UTF8))
    except ValidationError as error:
        mistakes = error.errors(include_url=False, include_input=False)[:3]
    causes = []
    for mistake in mistakes:
        field, *within = mistake["loc"] or ["body"]
        indices = "".join(f"[{index}]" for index in within if isinstance(index, int))
        causes.append(f"{field:.40}{indices}: {mistake['msg']}")
    status = {"json_invalid": 400, "too_long": 413}.get(mistakes[0]["type"], 422)
    raise HTTPException(status, "; ".join(causes))
