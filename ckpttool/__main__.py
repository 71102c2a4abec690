"""The command line as a whole process, which it need not leave fit for anything else."""

import atexit
import gc
import os
import sys


def program() -> None:
    gc.disable()  # Importing makes no garbage.
    codes: list[int] = []
    atexit.register(_leave, codes)  # Those that are registered later run before it.
    from ckpttool.cli.main import main

    gc.enable()
    try:
        main()
    except SystemExit as stop:
        codes += [stop.code] if isinstance(stop.code, int) else []
        raise


def _leave(codes: list[int]) -> None:
    """Skip the interpreter's freeing of every module, which is a tenth of a short command."""
    for code in codes:
        try:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
        except (OSError, ValueError):
            return
        os._exit(code)


if __name__ == "__main__":
    program()
