"""Writing a file so that a failure, a kill or a power cut leaves the old content or the new, and never a part."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def move(source: Path, target: Path) -> None:
    """Replaces `target` in one step, and waits until both the content and the new name are on the disk."""
    with source.open("r+b") as stream:
        os.fsync(stream.fileno())
    source.replace(target)
    if os.name == "posix":
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends well."""
    if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    partial = target.with_name(f".tae-fast.{secrets.token_hex(4)}")
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    try:
        if target.exists():
            shutil.copymode(target, partial)
        with partial.open("wb") as stream:
            yield stream
        move(partial, target)
    finally:
        partial.unlink(missing_ok=True)
