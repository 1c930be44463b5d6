"""Turns saved benchmark results into the tables and the picture of docs/benchmarks.md.

pytest bench/ --benchmark-only --benchmark-json=results.json
python bench/layer/report.py results.json

Each table lies between two comments in the page, which name its function below. The results must be a CPU's.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
Info = dict[str, Any]  # A benchmark's `extra_info`, as bench/timing.py fills it.
Results = dict[str, Info]  # The key is the benchmark's name, such as "test_shared[step]".
MODES = {"forward": "forward", "step": "training step"}
PEERS = "broadcast", "loop", "torch.compile", "compiled loop"  # Every plain PyTorch contender's name starts so.


def title_of(contender: str) -> str:
    """The benchmarks name the layer by its backend, and the page by its class."""
    return re.sub("^(native|ours)", "TAE", contender)


def table(head: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *rows])


def milliseconds(info: Info, name: str) -> str:
    value = 1e3 * info["seconds"][name]
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def ratio(info: Info, name: str) -> str:
    return f"{info['ratio'][name]:.2f}x"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def both_modes(results: Results, test: str, case: str = "") -> list[Info]:
    return [results[f"{test}[{case and f'{case}-'}{mode}]"] for mode in MODES]


def cases(results: Results, test: str) -> list[str]:
    """The cases of a benchmark that runs each in both modes."""
    return [found[1] for name in results if (found := re.fullmatch(rf"{test}\[(.*)-step\]", name))]


def contest(infos: list[Info]) -> str:
    """A row for each contender, with its time in both modes, and a training step's memory where that was measured."""
    peaks = infos[-1].get("peak_bytes")
    rows = [
        [title_of(name), *(f"{milliseconds(info, name)}, {ratio(info, name)}" for info in infos)]
        + ([megabytes(peaks[name])] if peaks else [])
        for name in infos[-1]["seconds"]
    ]
    return table(["", *MODES.values()] + (["memory of a step"] if peaks else []), rows)


def lead(info: Info, ours: str) -> str:
    """The fastest peer's time over that of `ours`. Peers that were allowed TF32 count only where `ours` was too."""
    peers = [name for name in info["ratio"] if name.startswith(PEERS) and ("TF32" in ours or "TF32" not in name)]
    return f"{min(info['ratio'][name] for name in peers) / info['ratio'][ours]:.1f}x"


def leads(results: Results) -> str:
    lines = {
        "`TAE`": ("test_shared", "native"),
        "`TAE`, where the peers have no page faults": ("test_without_page_faults", "native"),
        "`released.TAE`, the drop-in": ("test_per_topic", "released.TAE"),
    }
    rows = [
        [title, *(lead(info, name) for name in (ours, f"{ours}, TF32") for info in both_modes(results, test))]
        for title, (test, ours) in lines.items()
    ]
    return table(["", *MODES.values(), *(f"{title}, TF32" for title in MODES.values())], rows)


def shared(results: Results) -> str:
    return contest(both_modes(results, "test_shared"))


def per_topic(results: Results) -> str:
    return contest(both_modes(results, "test_per_topic"))


def indexed(results: Results) -> str:
    return contest(both_modes(results, "test_indexed"))


def precisions(results: Results) -> str:
    infos = {
        f"{case}, {title}": info
        for case in cases(results, "test_precisions")
        for title, info in zip(MODES.values(), both_modes(results, "test_precisions", case), strict=True)
    }
    float32, *others = next(iter(infos.values()))["seconds"]
    rows = [
        [title, milliseconds(info, float32), *(ratio(info, name) for name in others)] for title, info in infos.items()
    ]
    return table(["", float32, *others], rows)


def errors(results: Results) -> str:
    """The largest error of any case."""
    by_case = [both_modes(results, "test_precisions", case) for case in cases(results, "test_precisions")]
    names = list(by_case[0][0]["error"])
    rows = [
        [title, *(f"{max(info['error'][name] for info in infos):.0e}".replace("e-0", "e-") for name in names)]
        for title, infos in zip(["the output", "the key weight's gradient"], zip(*by_case, strict=True), strict=True)
    ]
    return table(["", *names], rows)


def sizes(results: Results) -> str:
    names = "native", "native, torch's product", "bare products"
    rows = [
        [f"{case}, {title}", milliseconds(info, "nn.Linear"), *(ratio(info, name) for name in names)]
        for case in cases(results, "test_sizes")
        for title, info in zip(MODES.values(), both_modes(results, "test_sizes", case), strict=True)
    ]
    return table(["", "nn.Linear", *(title_of(name) for name in names)], rows)


def layouts(results: Results) -> str:
    rows = [
        ["three quarters of the tokens are padding"]
        + [ratio(info, "a quarter real") for info in both_modes(results, "test_padding")],
        ["the same tokens, packed", *(ratio(info, "packed") for info in both_modes(results, "test_packed"))],
        ["a loss on the attention's entropy too", "", ratio(results["test_entropy_loss"], "with an entropy loss")],
    ]
    return table(["", *MODES.values()], rows)


def memory(results: Results) -> str:
    lines = {
        "shared weights, B=400": ("test_memory[shared-400]", "native"),
        "per-topic weights, B=200": ("test_memory[per_topic-200]", "native"),
        "eight bags, packed": ("test_bags", "packed"),
        "eight bags, padded": ("test_bags", "padded"),
    }
    rows = []
    for title, (test, name) in lines.items():
        size, peak = results[test]["input_bytes"], results[test]["peak_bytes"][name]
        rows.append([title, megabytes(size), megabytes(peak), f"{peak / size:.1f}x"])
    return table(["", "the real tokens' states", "memory of a step", "ratio"], rows)


def transformer(results: Results) -> str:
    rows = [
        [found[1], milliseconds(info, "the whole model")]
        + [f"{info['ratio'][name]:.1%}" for name in ("native", "broadcast")]
        for test, info in results.items()
        if (found := re.fullmatch(r"test_behind_a_transformer\[(.*)\]", test))
    ]
    return table(["encoder", "the whole model's step", "TAE", "TAE in plain PyTorch"], rows)


TABLES = [leads, shared, per_topic, indexed, precisions, errors, sizes, layouts, memory, transformer]


def plot(results: Results, hardware: str, path: Path) -> None:
    """A row of bar charts for each kind of weights."""
    rows = {
        "shared weights, B=40": ("test_shared", ["native", "native, TF32", "torch.compile, sigmoid"]),
        "the authors' architecture, B=8": ("test_per_topic", ["released.TAE", "released.TAE, TF32"]),
    }
    figure = Figure(figsize=(9.5, 4.4), layout="constrained")
    grid = figure.subplots(2, 3, sharey="row", height_ratios=[6, 4])
    for row, (heading, (test, first)) in zip(grid, rows.items(), strict=True):
        forward, step = both_modes(results, test)
        names = first + [name for name in ("torch.compile", "loop", "broadcast") if name in step["seconds"]]
        labels = [title_of(name).replace("TF32", "TF32 allowed") for name in names]
        colors = ["#969696" if name.startswith(PEERS) else "#08519c" for name in names]
        panels = {
            "forward, ms": [1e3 * forward["seconds"][name] for name in names],
            "training step, ms": [1e3 * step["seconds"][name] for name in names],
            "training step, MB": [step["peak_bytes"][name] / 1e6 for name in names],
        }
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            axes.bar_label(axes.barh(labels, values, color=colors), fmt="{:,.0f}", padding=3)
            axes.set(xticks=[], xlim=(0, 1.22 * max(values)), ylim=(len(names) - 0.5, -0.5))
            axes.set_title(title, loc="left", fontsize="medium")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        row[0].annotate(heading, (0, 1), (-8, 6), "axes fraction", "offset points", ha="right", fontweight="bold")
    figure.supxlabel(hardware, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", help="files that --benchmark-json wrote; a later one wins")
    parser.add_argument("--out", type=Path, default=PAGE, help="the page to write; the picture goes beside it")
    options = parser.parse_args()
    runs = [json.loads(path.read_bytes()) for path in options.results]
    results = {benchmark["name"]: benchmark["extra_info"] for run in runs for benchmark in run["benchmarks"]}
    machine = runs[0]["machine_info"]
    if machine["gpu"] or machine["tf32"] or (machine["dtype"], machine["batch"]) != ("float32", 40):
        parser.error("the page describes a run on a CPU, without --tf32, --dtype or --batch")
    if machine["quick"] and options.out.resolve() == PAGE.resolve():
        parser.error("times from --quick mean nothing; to rehearse, name another page with --out")
    hardware = (
        f"{machine['cpu']['brand_raw']} ({machine['simd']}), {machine['threads']} threads, torch {machine['torch']}"
    )

    try:
        sections = {"hardware": f"{hardware}."} | {make.__name__: make(results) for make in TABLES}
    except KeyError as error:
        parser.error(f"the results lack {error}")
    page = PAGE.read_text("utf-8")
    for name, text in sections.items():
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    plot(results, hardware, options.out.with_name("peers.png"))
    options.out.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
