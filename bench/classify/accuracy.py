"""Accuracy, time and memory beside Omikuji, its controls, and the paper's other experiments, on any corpus.

python bench/classify/accuracy.py CORPUS... [--experiment NAME...] [--seeds N] [--set OPTION=VALUE...] [--record FILE]
"""

import json
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import suppress
from pathlib import Path
from statistics import mean, stdev

SCORES = (
    *("P@1", "P@3", "P@5", "mean", "nDCG@5", "PSP@5", "MAP", "micro-F1", "calibration error"),
    *("R@5 without documents", "found by name", "P@1 elsewhere"),
)
OTHERS = {"best epoch": ".0f", "seconds": ".1f", "CPU seconds": ".0f", "GB": ".2f"}
EXPERIMENTS = (
    "omikuji",
    "names",
    "name-only",
    "controls",
    "heads",
    "shortlist",
    "models",
    "convergence",
    "topics",
    "word-drop",
)


def contenders(experiment, options, labels):
    """For each row's name: the function of `accuracy_runs` that makes it, and its arguments after the corpus."""
    import accuracy_runs as runs  # here, since every process that is weighed imports this file again
    from tae_fast.classify.settings import MODELS

    def changed(**changes):
        return runs.in_process, options | changes

    models = {title: changed(model=model) for model, title in MODELS.items()}
    heads = {f"topic head, {count}": changed(head="topic", topics=count) for count in (8, 32, 128)}
    return {
        "omikuji": {
            "Omikuji, words": (runs.omikuji, False),
            "Omikuji, with n-grams": (runs.omikuji, True),
            "`tae-fast train`": (runs.command, options),
        },
        "names": {
            "Omikuji, names as documents": (runs.omikuji, False, True),
            "ours, without names": (runs.with_names, options, False),
            "ours": (runs.with_names, options, True),
        },
        "name-only": {
            f"{fate}, {'with' if named else 'without'} names": (runs.name_only, options, keep, named)
            for keep, fate in ((False, "documents removed"), (True, "documents kept"))
            for named in (False, True)
        },
        "controls": {
            "mean pooling": (runs.mean_pooling, options),
            "one topic": changed(topics=1),
            "summed head, 30": changed(head="summed", topics=30),
            "topic head, the default": changed(),
        },
        "heads": {"one topic": changed(topics=1), **heads, "each label": changed(head="topic", topics=labels)},
        "shortlist": {f"shortlist: {size or 'all'}": changed(shortlist=size) for size in (0, 4096, 1024, 256)},
        "models": models,
        "convergence": models,
        "topics": {f"topics: {count}": changed(topics=count) for count in (1, 5, 10, 20, 30, 40, 50)},
        "word-drop": {f"word drop: {share}": changed(word_drop=share) for share in (0.0, 0.1, 0.3, 0.5)},
    }[experiment]


class Record:
    """Runs each job once. With a file, results are kept as lines of JSON, and a later command runs only the rest."""

    def __init__(self, path):
        self.path = path
        self.results = dict(map(json.loads, path.read_text().splitlines())) if path and path.exists() else {}

    def result(self, corpus, function, *arguments):
        key = json.dumps([corpus.name, function, *arguments], default=lambda each: each.__name__, sort_keys=True)
        if key not in self.results:
            self.results[key] = function(corpus, *arguments)
            if self.path:
                with self.path.open("a") as file:
                    print(json.dumps([key, self.results[key]]), file=file)
        return self.results[key]


def mean_precision(result):
    """Of P@1, P@3 and P@5, in percent."""
    return 100 * mean(result[f"P@{k}"] for k in (1, 3, 5))


def cell(column, results):
    """The mean over the seeds. The "mean" of P@1, P@3 and P@5 also has its standard deviation."""
    if column == "mean":
        values = [mean_precision(result) for result in results if "P@1" in result]
        spread = f" ± {stdev(values):.2f}" if len(values) > 1 else ""
        return f"{mean(values):.2f}{spread}" if values else ""
    values = [result[column] for result in results if result.get(column) is not None]
    if not values:
        return ""
    return f"{100 * mean(values):.1f}" if column in SCORES else format(mean(values), OTHERS[column])


def table(rows):
    columns = [column for column in (*SCORES, *OTHERS) if any(cell(column, results) for results in rows.values())]
    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    lines += [[name, *(cell(column, results) for column in columns)] for name, results in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_heads(rows, path):
    """Accuracy and time against the number of topics."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    topics = [results[0]["topics"] for results in rows.values()]
    panels = {
        "mean of P@1, P@3 and P@5, %": mean_precision,
        "CPU seconds an epoch": lambda result: result["CPU seconds"] / len(result["history"]),
    }
    for axes, (label, figure_of), scale in zip(figure.subplots(1, 2), panels.items(), ("linear", "log"), strict=True):
        axes.plot(topics, [mean(map(figure_of, results)) for results in rows.values()], marker="o")
        axes.set(xscale="log", yscale=scale, xlabel="topics", ylabel=label)
        axes.set_xticks(topics, [*map(str, topics)])
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
    return f"{table(rows)}\n\nwrote {path}"


def plot_convergence(rows, path):
    """The paper's Fig. 3, from the first seed. Baselines are dashed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, score in zip(figure.subplots(1, 2), ("P@5", "nDCG@5"), strict=True):
        for name, (result, *_) in rows.items():
            points = [(epoch["steps"], 100 * epoch[score]) for epoch in result["history"]]
            axes.plot(*zip(*points, strict=True), "-" if "TAE" in name else "--", marker=".", label=name)
        axes.set(xlabel="training steps", ylabel=f"validation {score}, %")
        axes.grid(alpha=0.3)
    axes.legend(ncols=2, fontsize="small")
    figure.savefig(path, dpi=100)
    return f"wrote {path}"


def option(text):
    name, _, value = text.partition("=")
    with suppress(ValueError):
        value = json.loads(value)
    return name.replace("-", "_"), value


def main(argv=None):
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path, metavar="CORPUS", help="a folder of training and test files")
    parser.add_argument("--experiment", nargs="+", choices=EXPERIMENTS, default=["omikuji"])
    parser.add_argument("--seeds", type=int, default=3, help="for our models; Omikuji takes no seed, and runs once")
    parser.add_argument("--set", nargs="+", type=option, default=[], metavar="OPTION=VALUE", help="for our models")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the rows whose names hold one")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep results here, and skip those that it has")
    given = parser.parse_args(argv)
    from accuracy_runs import splits

    record = Record(given.record)
    for corpus in given.corpora:
        labels = len(splits(corpus)[0].label_set())
        for experiment in given.experiment:
            rows = {}
            for seed in range(given.seeds):
                for name, job in contenders(experiment, dict(given.set, seed=seed), labels).items():
                    if any(text in name for text in given.only) and not (seed and name.startswith("Omikuji")):
                        rows.setdefault(name, []).append(record.result(corpus, *job))
            plot = {"convergence": plot_convergence, "heads": plot_heads}.get(experiment)
            shown = plot(rows, f"{experiment}-{corpus.name}.png") if plot else table(rows)
            print(f"\n{corpus.name}: {experiment}\n\n{shown}", flush=True)


if __name__ == "__main__":
    main()
