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
