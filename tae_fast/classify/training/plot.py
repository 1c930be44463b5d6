"""The convergence plot: the paper's Fig. 3, and the loss."""

import io

from matplotlib.figure import Figure

from tae_fast.classify.training.loop import Run


def convergence(title: str, run: Run) -> bytes:
    """A PNG."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    figure.suptitle(title)
    steps = [epoch["steps"] for epoch in run.history]
    panels = {"loss": "training loss", "P@5": "validation P@5", "nDCG@5": "validation nDCG@5"}
    for axes, (key, label) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.plot(steps, [epoch[key] for epoch in run.history], marker=".")
        axes.axvline(steps[run.best_epoch - 1], color="gray", linestyle=":", label="the epoch kept")
        axes.set(xlabel="training steps", ylabel=label, yscale="log" if key == "loss" else "linear")
        axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
