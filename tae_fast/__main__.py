"""`python -m tae_fast`: the self-check, or with arguments the classifiers' command line."""

import sys


def main() -> int:
    if len(sys.argv) == 1:
        from tae_fast import selfcheck

        return selfcheck.main()
    from tae_fast.classify.cli.main import main as run_command

    return run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
