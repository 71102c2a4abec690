"""How to add an optional package to the environment that ckpttool runs in."""

import shlex
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def install_command(*packages: str) -> str:
    """The command, in backquotes. A plain `pip install` would miss the private environment of pipx or `uv tool`."""
    environment = Path(sys.prefix)
    if (environment / "pipx_metadata.json").exists():
        installer = ["pipx", "inject", environment.name]
    elif PathFinder.find_spec("pip"):  # Asking every finder would make setuptools fail to import afterwards.
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv puts no pip into its environments.
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return f"`{shlex.join([*installer, *packages])}`"
