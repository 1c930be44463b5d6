"""What the command line reports in one line."""

from collections.abc import Callable


class InputError(ValueError):
    """A file, folder or option that the user can mend. The message names it and the cause."""


class SettingError(InputError):
    """An error that names options, so that Python can call them `batch_size` and the command line `--batch-size`."""

    def __init__(self, template: str, *names: str) -> None:
        """The last `{}` of `template` stand for `names`. Other braces are text."""
        super().__init__(template, *names)

    def spelled(self, spell: Callable[[str], str]) -> str:
        template, *names = self.args
        first, *rest = template.rsplit("{}", len(names))
        return first + "".join(spell(name) + text for name, text in zip(names, rest, strict=True))

    def __str__(self) -> str:
        return self.spelled(str)


class TextsCut(UserWarning):
    """A model with a limit on the length has left the end of some texts unread."""


class Resumable(KeyboardInterrupt):
    """Ctrl-C stopped a training run that its folder has on record."""


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError."""
    signs = "out of memory", "allocate memory", "not enough memory", "bad_alloc", "size calculation overflowed"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))
