"""The page that gpu_report.py writes: every job, what failed, the timings, and last what the project claims."""

import json
import re

from gpu_jobs import last_line

DTYPES = ["bfloat16", "float32"]
# What a training step should gain on the fastest contender whose name begins so.
GOALS = {"eager PyTorch": (("broadcast", "loop"), 20), "`torch.compile`": (("torch.compile",), 5)}
STEPS = {"shared": "test_shared[step]", "per-topic": "test_per_topic[step]"}
OURS = "triton", "native"
TABLE6 = re.compile(r"=+ (Table 6.*?) =+\n((?:(?:[#|A-Z].*)?\n)+)")  # its title, then headings, sentences and rows
SHOWN = {"tiles": "The sweep of Triton's tile sizes", "first-step": "The time to compile"}  # stages, shown whole


def races(folder, dtype):
    """By benchmark, the `extra_info` of bench/timing.py."""
    try:
        results = json.loads((folder / f"{dtype}.json").read_bytes())["benchmarks"]
    except (OSError, ValueError):  # the stage's own row says what happened
        return {}
    return {result["name"]: result["extra_info"] for result in results}


def table(title, header, rows):
    if not rows:
        return []
    lines = [header, ["---"] * len(header), *rows]
    return ["", f"## {title}", "", *("| " + " | ".join(line) + " |" for line in lines)]


def timings(dtype, found):
    rows = []
    for name, race in found.items():
        seconds, peaks = race.get("seconds", {}), race.get("peak_bytes", {})
        for contender in seconds | peaks:
            milliseconds = f"{1e3 * seconds[contender]:.3f}" if seconds else ""
            memory = "" if peaks.get(contender) is None else f"{peaks[contender] / 1e6:.0f}"
            rows.append([f"`{name}`", contender, milliseconds, memory])
    return table(f"Benchmarks in {dtype}", ["benchmark", "contender", "ms", "peak MB"], rows)


def gain(peers, ours, goal):
    if not peers:
        return "not run"
    ratio = min(peers) / ours
    return f"{ratio:.1f}x" if goal is None else f"{ratio:.1f}x, {'met' if ratio >= goal else 'MISSED'}"


def claims(found):
    """The goals are set for shared weights."""
    steps, replays = [], []
    for dtype, by_name in found.items():
        for weights, name in STEPS.items():
            seconds = by_name.get(name, {}).get("seconds", {})
            for backend in filter(seconds.__contains__, OURS):
                row = [dtype, weights, backend, f"{1e3 * seconds[backend]:.3f}"]
                for beginnings, goal in GOALS.values():
                    peers = [time for peer, time in seconds.items() if peer.startswith(beginnings)]
                    row.append(gain(peers, seconds[backend], goal if weights == "shared" else None))
                steps.append(row)
        for mode in "forward", "step":
            seconds = by_name.get(f"test_graph_replay[{mode}]", {}).get("seconds", {})
            for backend in filter(seconds.__contains__, OURS):
                times = seconds[backend], seconds.get(f"{backend}, CUDA graph", float("nan"))
                replays.append([dtype, mode, backend, *(f"{1e3 * time:.3f}" for time in times)])
    titles = [f"gain on {peer} (goal {goal}x)" for peer, (_, goal) in GOALS.items()]
    return [
        *table("A training step", ["dtype", "weights", "backend", "ms", *titles], steps),
        *table("CUDA graph replay", ["dtype", "pass", "backend", "eager, ms", "replayed, ms"], replays),
    ]


def quoted(title, lines):
    return ["", f"## {title}", "", "```", *lines, "```"]


def render(setting, stages, outcomes):
    lines = ["# tae_fast on a GPU", ""]
    if setting.rehearse:
        lines += ["**A rehearsal on the CPU: nothing below ran on a GPU, or under compute-sanitizer.**", ""]
    lines += [f"- {name}: {value}" for name, value in setting.machine.items()]
    rows = [
        [outcome.name, outcome.status, f"{outcome.seconds:.0f}", last_line(outcome.output).replace("|", "/")[:120]]
        for outcome in outcomes
    ]
    lines += table("Jobs", ["job", "result", "seconds", "last line"], rows)
    for outcome in outcomes:
        if outcome.status in ("failed", "timed out"):
            lines += quoted(f"{outcome.name}: {outcome.status}", outcome.output.splitlines()[-60:])
        elif outcome.status == "passed" and (title := SHOWN.get(outcome.name.partition(":")[0])):
            lines += ["", f"## {title}", "", outcome.output.strip()]
    found = {dtype: races(setting.out, dtype) for dtype in DTYPES if dtype in stages}
    for dtype in found:
        lines += timings(dtype, found[dtype])
    lines += claims(found)
    for outcome in outcomes:
        if outcome.name.startswith("table6:"):
            for title, text in TABLE6.findall(outcome.output):
                lines += ["", f"## {title}", "", text.strip()]
    return "\n".join(lines) + "\n"
