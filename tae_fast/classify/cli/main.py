"""Running a command, and how a failure reaches the user."""

import io
import os
import sys
from contextlib import suppress
from importlib.util import find_spec

from tae_fast.classify.cli import parser
from tae_fast.classify.errors import InputError, Resumable, SettingError, is_out_of_memory
from tae_fast.extension import BackendUnavailable

PREDICTING = "regex", "safetensors"  # Every command needs these packages of the `classify` extra.
TRAINING = "torch", "filelock", "tqdm"  # `train` needs these too.
SERVING = "fastapi", "uvicorn"  # `serve` needs these too, and its extra holds both sets.


def _fail(message: str, status: int = 1) -> int:
    print(f"tae-fast: error: {message}", file=sys.stderr)
    return status


def _flush() -> None:
    """Flushes standard output. What cannot be written is dropped, or Python's last flush would complain again."""
    if sys.stdout:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise


def main(argv: list[str]) -> int:
    """Runs one command and returns the exit status."""
    sys.stderr = sys.stderr or io.StringIO()  # If it is None, `print` would send the messages to standard output.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parser.parse(argv)
    except SystemExit as stop:
        with suppress(OSError):
            _flush()
        return int(stop.code or 0)
    needed = PREDICTING + {"train": TRAINING, "serve": SERVING}.get(options.command, ())
    if missing := " ".join(name for name in needed if find_spec(name) is None):
        extra = "serve" if options.command == "serve" else "classify"
        return _fail(f"{options.command} needs the `{extra}` extra; `pip install {missing}` completes it")

    from tae_fast.classify.cli import commands  # This needs the extra, and the help does not.

    try:
        try:
            getattr(commands, options.command)(options)
        finally:
            _flush()
    except SettingError as error:
        return _fail(error.spelled(parser.flag))
    except (InputError, BackendUnavailable) as error:
        return _fail(str(error))
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers"):
            raise
        return _fail(str(error))
    except BrokenPipeError:  # The reader has had enough, as `head` does. A shell reports that as 141.
        return 0 if options.command == "predict" else 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sizes = "--batch-size, --max-length, --vocabulary-size or --embedding-dim"
        advice = f"; try a lower {sizes}" if options.command == "train" else ""
        on_gpu = "CUDA" in str(error) or "HIP" in str(error)
        return _fail(
            f"the GPU is out of memory{advice}; --device cpu avoids it" if on_gpu else f"out of memory{advice}"
        )
    except KeyboardInterrupt as interrupt:
        return _fail(
            "interrupted; --resume goes on with this run" if isinstance(interrupt, Resumable) else "interrupted", 130
        )
    return 0
