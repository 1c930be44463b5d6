"""A new process's time to its first answer, and its peak memory, beside importing torch.

python bench/classify/starting.py MODEL...
"""

import os
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter

ROUNDS = 7


def measure(arguments):
    """The seconds and the peak megabytes of a Python process that is given one text."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    process.stdin.write(b"How long should I boil an egg?")
    process.stdin.close()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_maxrss / 1024  # Linux counts kilobytes.


def main():
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    commands = {"import torch": ["-c", "import torch"]}
    commands |= {model: ["-m", "tae_fast", "predict", model] for model in parser.parse_args().models}
    found = {name: [] for name in commands}
    for name in [*commands] * ROUNDS:
        found[name].append(measure(commands[name]))
    medians = {name: [statistics.median(each) for each in zip(*runs, strict=True)] for name, runs in found.items()}
    for name, (seconds, megabytes) in medians.items():
        print(f"{name}: {seconds:.2f} s, {seconds / medians['import torch'][0]:.2f}x, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
