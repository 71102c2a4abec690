"""What is known of the names that a pickle imports. It informs the user and guards nothing: no name is ever imported.

A name that is in neither list can still run anything when another program loads the file.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ckpttool.model.tree import PickledObject

# All that most files name. For those, the two long patterns are never compiled.
_PLUMBING = re.compile(r"collections\.OrderedDict|torch\.(_utils\._rebuild_\w+|\w+Storage)")
# Protocol 2 writes `subprocess` as `commands`.
# One module can be reached through another, as in `torch.serialization.os.system`, so any start is allowed.
_RUNS_CODE = (
    r"(^|\.)("
    r"_?(os|posix|nt)\.(system|popen\d?|exec\w+|spawn\w+|posix_spawnp?|startfile|fork\w*)"
    r"|(builtins|__builtins?__)\.(eval|exec|execfile|compile|__import__|breakpoint|apply)"
    r"|(subprocess|commands)\.(Popen|run|call|check_call|check_output|getoutput|getstatusoutput|create_subprocess_\w+)"
    r"|_posixsubprocess\.\w+|asyncio\.create_subprocess_\w+|pty\.(spawn|fork)|platform\.popen"
    r"|runpy\.\w+|importlib\.(import_module|__import__)|pkgutil\.resolve_name|pydoc\.(locate|pipe_?pager|importfile)"
    r"|(_?pickle|cPickle|dill|_dill|marshal|cloudpickle)\.loads?|types\.(CodeType|FunctionType)"
    r"|code\.(interact|Interactive\w+)|timeit\.(timeit|repeat|Timer)|(cProfile|profile|pdb)\.run\w*|bdb\.Bdb\.run\w*"
    r"|ctypes\.(CDLL|PyDLL|WinDLL|cdll|windll)|webbrowser\.open\w*|pip\.(_internal\.)?main"
    r"|torch\.(hub\.load|load|serialization\.load|utils\.collect_env\.run\w*)|runstring"
    r")(\.|$)"
)
_FAMILIAR = (
    r"argparse\.Namespace|types\.SimpleNamespace|collections\.(OrderedDict|defaultdict|deque|Counter)|_codecs\.encode"
    r"|builtins\.(dict|list|tuple|set|frozenset|int|long|float|bool|str|unicode|bytes|bytearray|complex|slice|x?range|object)"
    r"|copy_?reg\._reconstructor|datetime\.\w+|decimal\.Decimal|fractions\.Fraction|uuid\.UUID|typing\.Any"
    r"|pathlib\.(_local\.)?\w*Path"
    r"|numpy\.(ndarray|dtype|dtypes\.\w+|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\.(_utils\._rebuild_\w+|\w+Storage|Size|Tensor|device|torch_version\.TorchVersion)"
    r"|torch\.(nn\.modules|optim|distributed\.checkpoint)\.\w+\.(_?[A-Z]\w*|_MEM_FORMAT_ENCODING)"
    r"|omegaconf\.\w+\.[A-Z]\w*"
    r"|(transformers\.(training_args\w*|trainer_(pt_)?utils)|accelerate\.(state|utils\.dataclasses))\.[A-Z]\w*"
)
# Protocol 2 writes Python 2's names.
_RENAMED = {
    "builtins.long": "builtins.int",
    "builtins.unicode": "builtins.str",
    "builtins.xrange": "builtins.range",
    "copy_reg._reconstructor": "copyreg._reconstructor",
}
_LONGEST_ARGUMENT = 200
_MOST_ARGUMENTS = 6
# The class of a dtype is not named in the file, and torch wants it allowed too.
_NUMPY_DTYPES = '*(type(numpy.dtype(code)) for code in numpy.typecodes["All"])'


def runs_code(name: str) -> bool:
    return not _PLUMBING.fullmatch(name) and re.search(_RUNS_CODE, name) is not None


def is_familiar(name: str) -> bool:
    """Whether it is one of the classes of plain data that checkpoints commonly hold."""
    return re.fullmatch(_FAMILIAR, name) is not None


def call_text(record: PickledObject) -> str:
    """Such as `posix.system('ls')`."""
    return f"{record.class_name}({_arguments(record.args, depth=2)})"


def _arguments(values: Sequence[Any], depth: int) -> str:
    shown = [_argument(value, depth) for value in values[:_MOST_ARGUMENTS]]
    return ", ".join(shown + ["..."] * (len(values) > _MOST_ARGUMENTS))


def _argument(value: Any, depth: int) -> str:
    if isinstance(value, (str, bytes)):
        return repr(value[:_LONGEST_ARGUMENT]) + "..." * (len(value) > _LONGEST_ARGUMENT)
    if isinstance(value, (list, tuple)) and depth:
        return f"[{_arguments(value, depth - 1)}]"
    if isinstance(value, PickledObject) and depth:
        return f"{value.class_name}({_arguments(value.args, depth - 1)})"
    return repr(value) if value is None or (isinstance(value, (int, float)) and abs(value) < 1e30) else "..."


def allowing_line(refused: Iterable[str]) -> str | None:
    """The Python that lets `torch.load(weights_only=True)` take these names. None if it should not be offered."""
    names = [_RENAMED.get(name, name) for name in sorted(refused)]
    is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for name in names for part in name.split("."))
    if not names or not is_plain or any(map(runs_code, names)):
        return None
    # What numpy 1 kept in `core` now has another name than the one in the file.
    entries = [f'({name}, "{name}")' if name.startswith("numpy.core.") else name for name in names]
    return f"torch.serialization.add_safe_globals([{', '.join(entries + [_NUMPY_DTYPES] * ('numpy.dtype' in names))}])"
