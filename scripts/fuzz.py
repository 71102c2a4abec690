"""Fuzz one of our parsers from the fixtures: scripts/fuzz.py PARSER [SECONDS]. Needs `pip install atheris`.

A crash, an input that takes over 20 seconds, or more than 1 GiB of memory ends the run and saves the input.
"""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
with atheris.instrument_imports(include=["ckpttool"]):
    from support import fuzz_targets

    import ckpttool

    parser = sys.argv[1]
    work = Path(tempfile.gettempdir(), f"ckpttool-fuzz-{parser}")
    (work / "inputs").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(fuzz_targets.SEEDS[parser]()):
        (work / "inputs" / f"seed-{number}").write_bytes(seed)
        fuzz_targets.attempt(parser, seed, work / "input")  # Imports the parser while imports are instrumented.

print(f"fuzzing the {parser} parser of ckpttool {ckpttool.__version__} in {work}")
limits = [f"-max_total_time={sys.argv[2] if sys.argv[2:] else 300}", "-timeout=20", "-rss_limit_mb=1024"]
atheris.Setup(
    [sys.argv[0], str(work / "inputs"), f"-artifact_prefix={work}/", *limits],
    lambda data: fuzz_targets.attempt(parser, data, work / "input"),
)
atheris.Fuzz()
