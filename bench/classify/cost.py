"""What a whole job costs, measured in a process of its own."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def spent(wall, processor):
    """Since those readings of `perf_counter` and `process_time`, with this process's peak memory, on Linux."""
    status = Path("/proc/self/status")  # unlike `getrusage`, it does not count the parent's peak
    peak = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 / 1e9 if status.exists() else None
    return {"seconds": time.perf_counter() - wall, "CPU seconds": time.process_time() - processor, "GB": peak}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def command(arguments):
    """Runs `tae-fast`, from its imports to its last file."""
    began = time.perf_counter(), time.process_time()
    from tae_fast.classify.cli.main import main

    if main(arguments):
        raise RuntimeError(f"tae-fast {' '.join(arguments)} failed")
    return spent(*began)
