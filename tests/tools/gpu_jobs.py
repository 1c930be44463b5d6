"""How gpu_report.py runs a command: with a deadline, a log, and nothing left behind."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from children import child_environment

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 4  # between asking a late job to stop, so that pytest sums up, and killing it
PROGRAMS = os.pathsep.join(
    [
        str(Path(sys.executable).parent),
        os.environ.get("PATH", ""),
        os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
    ]
)


@dataclass
class Job:
    name: str
    commands: list  # run in turn, until one fails
    environment: dict = field(default_factory=dict)
    evidence: str = r"\d+ passed"  # a job whose output lacks it did nothing, as when every test was skipped
    skip: str = ""  # why it cannot run here


@dataclass
class Outcome:
    name: str
    status: str  # passed, failed, timed out or skipped
    output: str
    seconds: float = 0


def job_environment():
    search = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests" / "tools"), os.environ.get("PYTHONPATH")]))
    cache = {"TRITON_CACHE_DIR": str(ROOT / "build/triton-cache")}  # unless it is named, `torch.compile` moves it
    return cache | child_environment(PATH=PROGRAMS, PYTHONPATH=search, PYTHONUNBUFFERED="1")


def ask(*command, seconds=10):
    """What a short command prints, or why it prints nothing."""
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=job_environment(), cwd=ROOT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({type(error).__name__})"
    return result.stdout.strip() or f"unknown ({last_line(result.stderr)})"


def last_line(text):
    return text.strip().rpartition("\n")[2]


def run_command(command, environment, log, deadline):
    """Its exit status, or None if time ran out. Whatever it started ends with it."""
    child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return child.wait(max(0, deadline - GRACE_SECONDS - time.monotonic()))
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def run_job(stage, job, folder, deadline):
    name, start = f"{stage}: {job.name}", time.monotonic()
    if job.skip:
        return Outcome(name, "skipped", job.skip)
    if start > deadline - GRACE_SECONDS:
        return Outcome(name, "timed out", f"never started; `python tests/gpu_report.py {stage}` has more time")
    path = folder / (re.sub(r"\W+", "-", name) + ".log")
    with open(path, "w") as log:
        for command in job.commands:
            try:
                code = run_command(command, job_environment() | job.environment, log, deadline)
            except OSError as error:
                print(error, file=log)
                code = 1
            if code != 0:
                break
    output = path.read_text(errors="replace")
    status = "timed out" if code is None else "passed" if code == 0 and re.search(job.evidence, output) else "failed"
    return Outcome(name, status, output, time.monotonic() - start)
