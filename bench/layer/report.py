"""Turns saved benchmark results into the tables and figures of docs/benchmarks.md.

pytest bench/layer/test_encoder.py --benchmark-only --benchmark-json=results.json
python bench/layer/report.py results.json

A table whose benchmark is not among the results stays as it is.
"""

import argparse
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
Results = dict[str, dict[str, Any]]  # each benchmark's `extra_info`, by its name
MODES = {"forward": "forward", "step": "training step"}
FLOORS = ("nn.Linear", "bare products")
# The other benchmarks vary one of these workloads, so they show ratios alone and each time stands once.
WITH_TIMES = ("test_shared", "test_per_topic", "test_indexed", "test_small_call")


def table(head: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(head) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *rows])


def cell(info: dict[str, Any], name: str, with_time: bool = False) -> str:
    seconds, ratio = info["seconds"][name], f"{info['ratio'][name]:.2f}x"
    return f"{1e3 * seconds:,.{3 if seconds < 0.002 else 1}f} ms, {ratio}" if with_time else ratio


def contest(results: Results, test: str) -> str:
    """A row for each contender, and columns for the forward and the step where the test has both."""
    infos = {title: results[f"{test}[{mode}]"] for mode, title in MODES.items() if f"{test}[{mode}]" in results}
    infos = infos or {"time": results[test]}
    last = list(infos.values())[-1]
    names = [name for name in last["seconds"] if "peak_bytes" not in last or name not in FLOORS]  # shown apart
    rows = [[name, *(cell(info, name, test in WITH_TIMES) for info in infos.values())] for name in names]
    if "peak_bytes" not in last:
        return table(["", *infos], rows)
    for row in rows:
        row += [f"{info['peak_bytes'][row[0]] / 1e6:,.0f} MB" for info in infos.values()]
    return table(["", *infos, *(f"memory, {title}" for title in infos)], rows)


def floors(results: Results) -> str:
    rows = []
    for width in 512, 300, 128:
        for mode, title in MODES.items():
            info = results[f"test_floor[{width}-{mode}]"]
            _, *names = info["seconds"]
            rows.append([f"D={width}, {title}", *(cell(info, name) for name in names)])
    return table(["", *names], rows)


def lead(results: Results) -> str:
    """The faster peer's time over ours, with the peers' product and as shipped."""
    rows = []
    for case in "step", "step without page faults", "forward":
        ratios = results[f"test_lead[{case}]"]["ratio"]
        peer = min(ratio for name, ratio in ratios.items() if not name.startswith("native"))
        leads = [f"{peer / ratios[name]:.1f}x" for name in ("native, torch's product", "native")]
        rows.append([case.replace("step", MODES["step"]), *leads])
    return table(["", "with the same matrix product", "with our own"], rows)


def topic_vectors(results: Results) -> str:
    infos = {f"N={topics}": results[f"test_topic_vectors[{topics}]"] for topics in (32, 128)}
    rows = [[name, *(cell(info, name, True) for info in infos.values())] for name in infos["N=32"]["seconds"]]
    return table(["", *infos], rows)


def memory(results: Results) -> str:
    cases = {"shared, B=400": "test_memory[shared-400]", "per-topic, B=200": "test_memory[per_topic-200]"}
    rows = []
    for title, test in (cases | {"eight bags": "test_bags"}).items():
        size, peaks = results[test]["input_bytes"], results[test]["peak_bytes"]
        for name, peak in peaks.items():
            label = f"{title}, {name}" if len(peaks) > 1 else title
            rows.append([label, f"{size / 1e6:,.0f} MB", f"{peak / 1e6:,.0f} MB", f"{peak / size:.2f}x"])
    return table(["", "real input", "a training step's memory", "ratio"], rows)


def growth(results: Results) -> str:
    cells = [cell(results[f"test_growth[{size}]"], "10x") for size in "BLN"]
    return table(["", *(f"ten times {size}" for size in "BLN")], [["a training step's time", *cells]])


def plot_peers(results: Results, hardware: str, path: Path) -> None:
    forward, step = results["test_shared[forward]"], results["test_shared[step]"]
    names = [name for name in step["seconds"] if name != FLOORS[1]]
    ours = {"native": "tae_fast, native", "triton": "tae_fast, Triton"}
    if "native, torch's product" in names:
        ours = {"native": "tae_fast", "native, torch's product": "tae_fast, with torch's product"}
    labels = [(ours | {"nn.Linear": "nn.Linear for the keys alone"}).get(name, name) for name in names]
    colors = ["#08519c" if name in ours else "#d9d9d9" if name in FLOORS else "#969696" for name in names]
    panels = {
        "forward, ms": [1e3 * forward["seconds"][name] for name in names],
        "training step, ms": [1e3 * step["seconds"][name] for name in names],
        "training step, peak MB": [step["peak_bytes"][name] / 1e6 for name in names],
    }
    figure = Figure(figsize=(9.5, 2.8), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(labels, values, color=colors), fmt=lambda x: f"{x:,.{0 if x > 10 else 2}f}", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.22 * max(values)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(hardware, fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", help="files that --benchmark-json wrote on one machine")
    runs = [json.loads(path.read_bytes()) for path in parser.parse_args().results]
    results = {benchmark["name"]: benchmark["extra_info"] for run in runs for benchmark in run["benchmarks"]}
    machine = runs[0]["machine_info"]
    hardware = machine["gpu"] or f"{machine['cpu']['brand_raw']} ({machine['simd']}), {machine['threads']} threads"
    hardware += f", torch {machine['torch']}, {machine['dtype']}, B={machine['batch']}"

    special = {"test_floor": floors, "test_memory": memory, "test_growth": growth}
    special |= {"test_lead": lead, "test_topic_vectors": topic_vectors}

    def section(match: re.Match[str]) -> str:
        name = match[1]
        if name != "hardware" and not any(test.partition("[")[0] == name for test in results):
            return match[0]
        text = f"{hardware}." if name == "hardware" else special.get(name, partial(contest, test=name))(results)
        return f"<!-- {name} -->\n{text}\n<!-- /{name} -->"

    if machine["quick"]:
        parser.error("times from --quick mean nothing")
    page = DOCS / "benchmarks.md"
    try:
        text = re.sub(r"<!-- (\w+) -->.*?<!-- /\1 -->", section, page.read_text("utf-8"), flags=re.DOTALL)
        if "test_shared[step]" in results:
            plot_peers(results, hardware, DOCS / "peers.png")
    except KeyError as error:
        parser.error(f"the results hold only a part of a table: they lack {error}")
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
