"""`python -m tae_fast`: the self-check, or with arguments the classifiers' command line."""

import os
import sys


def _check() -> int:
    from tae_fast import selfcheck

    try:
        return selfcheck.main()
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or else Python's last flush would fail too.
        return 141  # A shell reports this status for a program that SIGPIPE has ended.


def main() -> int:
    if len(sys.argv) == 1:
        return _check()
    from tae_fast.classify.cli.main import main as run_command

    return run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
