"""Turns saved benchmark results into the tables and the plot of docs/table6.md.

pytest bench/table6/test_table6.py --benchmark-only --benchmark-json=results.json
python bench/table6/report.py results.json

Several files are merged, so the shapes may be timed apart, and one may be timed again: the later file wins.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from grid import VARIANTS, Figures
from tables import MODELS, parameter_tables, time_tables
from tae_fast.classify.settings import Settings

PAGE = Path(__file__).parents[2] / "docs" / "table6.md"
COLORS = "#9ecae1", "#08519c", "#fdae6b", "#d94801"  # There is one for each of `VARIANTS`.


def plot(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(10, 0.5 + 3 * len(figures.timed)), layout="constrained")
    grid = figure.subplots(len(figures.timed), 2, sharey=True, squeeze=False)
    for row, corpus in zip(grid, figures.timed, strict=True):
        for axes, mode in zip(row, ("train", "test"), strict=True):
            for place, model in enumerate(MODELS):
                variants = zip((-0.3, -0.1, 0.1, 0.3), VARIANTS, COLORS, strict=True)
                has_topics = Settings(model=model).has_topics
                for offset, variant, color in variants if has_topics else [(0.0, VARIANTS[0], "gray")]:
                    if seconds := figures.get(corpus, mode, model, variant):
                        label = str(variant) if has_topics else "baseline"
                        axes.barh(place + offset, 1e3 * seconds, 0.2, color=color, label=label)
            axes.set(title=f"{corpus}, {mode}", xlabel="ms for a batch", xscale="log", axisbelow=True)
            axes.set_yticks(range(len(MODELS)), [Settings(model=model).title for model in MODELS])
            axes.grid(axis="x", which="both", alpha=0.3)
    grid[0, 0].invert_yaxis()
    legend = {bars.get_label(): bars for axes in grid.flat for bars in axes.containers}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def machine(info: dict[str, Any]) -> str:
    hardware = info["gpu"] or f"{info['cpu']['brand_raw']}, {info['threads']} threads"
    options = ", with TF32 allowed" * info["tf32"] + ", with --quick" * info["quick"]
    return f"Measured on {hardware}, with torch {info['torch']}, in {info['dtype']}{options}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", help="the files that --benchmark-json wrote")
    parser.add_argument("--out", type=Path, default=PAGE, help="the page to write; the plot goes beside it")
    options = parser.parse_args()
    infos = [
        {**benchmark["extra_info"], "machine": machine(saved["machine_info"])}
        for saved in (json.loads(path.read_bytes()) for path in options.results)
        for benchmark in saved["benchmarks"]
    ]
    grid = [info for info in infos if info.get("table") == "6"]
    if not grid:
        parser.error("the files hold no result of bench/table6/test_table6.py")
    hardware, *others = {info["machine"] for info in grid}
    if others:
        parser.error(f"the results do not go together. {hardware} {others[0]}")
    if any(info["quick"] for info in grid) and options.out.resolve() == PAGE.resolve():
        parser.error("times from --quick mean nothing; to rehearse, name another page with --out")

    figures, image = Figures(grid), options.out.with_suffix(".png")
    plot(figures, image)
    sections = {
        "times": f"{hardware}\n\n![The times below as bars]({image.name})\n\n{time_tables(figures)}",
        "parameters": parameter_tables(),
    }
    page = PAGE.read_text("utf-8")
    for name, text in sections.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
        print(text, end="\n\n")
    options.out.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
