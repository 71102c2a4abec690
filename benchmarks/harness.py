"""Timing whole processes. This module imports nothing large, since a child's peak memory starts from its parent's."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CKPTTOOL = [sys.executable, "-m", "ckpttool"]


@dataclass(frozen=True)
class Timing:
    seconds: float
    mib: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mib:,.0f} MiB"


def run_once(command, exits=(0,)):
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in exits:
        sys.exit(f"{command} exited {process.returncode}:\n{said.decode()[-2000:]}")
    return Timing(seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def race(commands, repeats, exits=(0,), before=lambda: None, warm_up=True):
    """Each command's median time and highest peak. They take turns, so that a slow moment falls on all alike."""
    timings = {name: [] for name in commands}
    for _ in range(repeats + warm_up):
        for name, command in commands.items():
            before()
            timings[name].append(run_once(command, exits))
    return {
        name: Timing(statistics.median(each.seconds for each in runs[warm_up:]), max(each.mib for each in runs))
        for name, runs in timings.items()
    }


def make(kind, folder, maker="make_data.py"):
    """Have a script write one set of files, unless an earlier run left it there."""
    done = folder / kind / "done"
    if not done.exists():
        done.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, HERE / maker, kind, done.parent], check=True)
        os.sync()
        done.touch()
    return done.parent


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def evict(*paths):
    """Drop files from the page cache."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache_only(data, *paths):
    """Have these files and folders in the page cache, and none of the other data, which would crowd out the output."""
    for pattern in ("*/*", "*/*/*"):  # The large files lie no deeper.
        evict(*filter(Path.is_file, data.glob(pattern)))
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*titles):
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    models = (
        [line.split(": ")[1] for line in cpuinfo.read_text().splitlines() if "model name" in line]
        if cpuinfo.exists()
        else []
    )
    return f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
