"""Lets a process fork after torch has worked in it, as a server does that loads a model before it starts its workers.

GCC's OpenMP runtime, which torch uses on Linux, keeps a pool of threads. A forked child has the pool's record but not
its threads, and waits for them for ever. So the parent ends its pool before each fork, and both start one as needed.
"""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

HARD = 2  # omp_pause_hard


@cache
def allow() -> None:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # a torch that is built on another runtime, which sees to this itself
            pause = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
            os.register_at_fork(before=lambda: pause(HARD))
