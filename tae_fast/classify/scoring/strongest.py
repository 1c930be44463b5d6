"""Chooses the few words that are a label's evidence."""

import numpy as np

MOST_WORDS = 5  # The evidence for a label has at most this many words.
WEAKEST = 0.1  # A word is left out if its weight is below this share of the strongest word's.

Strongest = list[list[tuple[int, float]]]  # For each label, its words' places in the text and their rounded weights.


def strongest_tokens(weights: np.ndarray, places: np.ndarray, sign: int = 1) -> Strongest:
    """From `weights`, [labels, tokens], the tokens that add most to each label. A `sign` of -1 reverses that."""
    best = (-sign * weights).argsort(1, kind="stable")[:, :MOST_WORDS]
    rows = zip(places[best].tolist(), weights[np.arange(len(best))[:, None], best].tolist(), strict=True)
    return [
        [
            (place, float(f"{weight:.4g}"))
            for place, weight in zip(firsts, row, strict=True)
            if sign * weight > WEAKEST * abs(row[0])
        ]
        for firsts, row in rows
    ]
