"""The convergence plot: the paper's Fig. 3, and the loss."""

import io
from importlib.util import find_spec

from tae_fast.classify.storage.format import Run

PANELS = {"loss": "training loss", "P@5": "validation P@5", "nDCG@5": "validation nDCG@5"}


def convergence(title: str, run: Run) -> bytes | None:
    """A PNG, or None without matplotlib, which an install that only predicts does not have."""
    if not find_spec("matplotlib"):
        return None
    from matplotlib.figure import Figure  # Unlike pyplot, this opens no window and keeps no global state.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11.3, 3.5), dpi=100)
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.15, top=0.8, wspace=0.28)
    figure.suptitle(f"{title}. The red line marks epoch {run.best_epoch}, which is kept.")
    steps = [epoch["steps"] for epoch in run.history]
    for axes, (key, label) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        axes.plot(steps, [epoch[key] for epoch in run.history], marker=".")
        axes.axvline(steps[run.best_epoch - 1], color="red", linewidth=1)
        axes.set(title=label, xlabel="training steps")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(color="gainsboro")
    figure.savefig(stream := io.BytesIO(), format="png")
    return stream.getvalue()
