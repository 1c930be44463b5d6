"""The convergence plot: the paper's Fig. 3, and the loss. Pillow draws it, since matplotlib would take longer to import
than a small corpus takes to learn."""

import io

from tae_fast.classify.storage.format import Run

PANELS = {"loss": "training loss", "P@5": "validation P@5", "nDCG@5": "validation nDCG@5"}
WIDTH, HEIGHT, TOP, BOTTOM, MARGIN = 370, 350, 60, 295, 70  # pixels, of one panel
TICKS = 4


def convergence(title: str, run: Run) -> bytes:
    """A PNG."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (len(PANELS) * WIDTH + 20, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(13)
    heading = f"{title}. The red line marks epoch {run.best_epoch}, which is kept."
    draw.text((image.width / 2, 18), heading, "black", anchor="mm")
    steps = max(1, run.history[-1]["steps"])
    for panel, (key, label) in enumerate(PANELS.items()):
        left, right, values = panel * WIDTH + MARGIN, (panel + 1) * WIDTH - 10, [epoch[key] for epoch in run.history]
        low, span = min(values), (max(values) - min(values)) or 1
        for share in (tick / TICKS for tick in range(TICKS + 1)):
            x, y = left + share * (right - left), BOTTOM - share * (BOTTOM - TOP)
            draw.line([left, y, right, y], "gainsboro")
            draw.text((left - 6, y), f"{low + share * span:.3g}", "black", anchor="rm")
            draw.text((x, BOTTOM + 14), f"{share * steps:.0f}", "black", anchor="mm")
        for y, text in (TOP - 16, label), (BOTTOM + 36, "training steps"):
            draw.text(((left + right) / 2, y), text, "black", anchor="mm")
        points = [
            (left + epoch["steps"] / steps * (right - left), BOTTOM - (epoch[key] - low) / span * (BOTTOM - TOP))
            for epoch in run.history
        ]
        kept = points[run.best_epoch - 1][0]
        draw.line([kept, TOP, kept, BOTTOM], "red")
        draw.line(points, "steelblue", 2)
        for point in points:
            draw.circle(point, 3, "steelblue")
    image.save(stream := io.BytesIO(), "png")
    return stream.getvalue()
