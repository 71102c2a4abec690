"""Makes the data, runs ckpttool and its rivals as whole processes, and prints times, memory and ratios as Markdown.

    python benchmarks/speed.py [SECTION...] [--data DIR] [--out DIR] [--repeats N]

The data takes about 70 GB for all sections and 5.4 GB for `rivals`. It is kept in --data for the next run.
"""

import argparse
import compileall
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import CKPTTOOL, HERE, cache_only, empty, evict, machine, make, race, row, table
from listing import listing
from values import values

SCRIPT = [sys.executable, HERE / "torch_scripts.py"]
START_UP = [sys.executable, "-c", "import click"]


def _against_the_script(race, title, jobs):
    table(title, "ckpttool", "torch script", "script / ckpttool", "limit", "ckpttool / limit")
    for name, (ours, theirs, limit) in jobs.items():
        times = race({"ours": CKPTTOOL + ours, "script": SCRIPT + theirs, "limit": limit})
        tool, script, floor = times.values()
        label = "importing click" if limit is START_UP else f"`{limit[0]}`"
        speedup, overhead = script.seconds / tool.seconds, tool.seconds / floor.seconds
        row(name, tool, script, f"{speedup:.1f}x", f"{label} {floor.seconds:.2f} s", f"{overhead:.1f}x")


def rivals(data, out, race):
    folder = make("standard", data)
    pt, same, other, wide = (folder / name for name in ("a.pt", "a.safetensors", "b.safetensors", "float32.pt"))
    made = out / "out.safetensors"
    cache_only(data, folder)
    jobs = {
        "`inspect` a .pt": (["inspect", pt], ["inspect", pt], START_UP),
        "`inspect --json`": (["inspect", pt, "--json"], ["inspect", pt], START_UP),
        "`diff`, every value changed": (["diff", same, other], ["diff", same, other], ["cat", same, other]),
        "`diff`, .pt against equal safetensors": (["diff", pt, same], ["diff", pt, same], ["cat", pt, same]),
        "`validate` with values": (["validate", pt], ["validate", pt], ["cat", pt]),
        "`convert` .pt to safetensors": (["convert", pt, made], ["convert", pt, made], ["cp", pt, made]),
        "`convert` float32 to float16": (
            ["convert", wide, made, "--dtype", "float16"],
            ["halve", wide, made],
            ["cat", wide],
        ),
    }
    _against_the_script(race, "job", jobs)
    if shutil.which("sft"):
        tool, sft = race(
            {"ours": [*CKPTTOOL, "diff", same, other], "sft": ["sft", "diff", same, other, "--delta"]}
        ).values()
        print(f"\nsft-cli's diff of the changed pair: {sft}, {sft.seconds / tool.seconds:.1f}x ckpttool's time.")
    else:
        print("\nsft-cli is not on PATH, and was not run.")


def _growth(race, label, small, large, **options):
    before, after = race({"small": CKPTTOOL + small, "large": CKPTTOOL + large}, **options).values()
    row(label, before, after, f"{after.seconds / before.seconds:.1f}x")


def _control(race, label, small, large, **options):
    """How the machine itself scales on the same files."""
    before, after = race({"small": small, "large": large}, warm_up=False, **options).values()
    row(label, f"{before.seconds:.2f} s", f"{after.seconds:.2f} s", f"{after.seconds / before.seconds:.1f}x")


def _commands(a, b, out):
    return {
        "`inspect --hash`": ["inspect", a, "--hash"],
        "`inspect --stats`": ["inspect", a, "--stats"],
        "`diff`": ["diff", a, b],
        "`validate`": ["validate", a],
        "`convert`": ["convert", a, out / "out.safetensors"],
        "`average`": ["average", a, b, "-o", out / "out.safetensors"],
    }


def tenfold(data, out, race):
    """Both sizes are read from disk and written to it, as the larger does not fit in memory beside its output."""
    folders, out = [make(kind, data) for kind in ("standard", "tenfold")], data / "out"
    files = [folder / name for folder in folders for name in ("a.pt", "b.safetensors")]
    small, large = _commands(*files[:2], out), _commands(*files[2:], out)

    def cold():
        empty(out)
        evict(*files)

    table("from a cold disk", "1.08 GB", "10.8 GB", "growth")
    for name in small:
        _growth(race, name, small[name], large[name], before=cold, warm_up=False)
    _control(race, "`cat` of both", ["cat", *files[:2]], ["cat", *files[2:]], before=cold)
    empty(out)


def one_tensor(data, out, race):
    folder = make("one_tensor", data)
    table("one tensor", "0.4 GB", "4 GB", "growth")
    for form in ("plain-{}.pt", "transposed-{}.pt", "sharded-{}"):
        small, large = (
            _commands(folder / form.format(size), folder / form.format(size), out) for size in ("small", "large")
        )
        cache_only(data, folder / form.format("small"), folder / form.format("large"))
        for name in small:
            _growth(race, f"{form.split('-')[0]}, {name}", small[name], large[name], warm_up=False)
    small, large = ([folder / f"{form}-{size}.pt" for form in ("plain", "transposed")] for size in ("small", "large"))
    cache_only(data, *small, *large)
    _growth(race, "`diff`, plain against transposed", ["diff", *small], ["diff", *large], warm_up=False)
    _control(race, "`cp`", ["cp", small[0], out], ["cp", large[0], out])


def dtypes(data, out, race):
    folder = make("dtypes", data)
    names = ["bfloat16", "float16", "float32", "float8_e4m3fn"]
    table("GB a second", *names, "bfloat16 / slowest")
    for command, sides in (("diff", "ab"), ("validate", "a")):
        files = {name: [folder / f"{name}-{side}.safetensors" for side in sides] for name in names}
        times = race({name: [*CKPTTOOL, command, *files[name]] for name in names})
        rates = [sum(file.stat().st_size for file in files[name]) / times[name].seconds / 1e9 for name in names]
        row(f"`{command}`", *(f"{rate:.1f}" for rate in rates), f"{rates[0] / min(rates):.1f}x")


def many_tensors(data, out, race):
    folder, made = make("many_tensors", data), out / "out.safetensors"
    a, b = folder / "60000-a", folder / "60000-b"
    cache_only(data, a, b)
    jobs = {
        "`inspect`": (["inspect", a], START_UP),
        "`diff`, all changed": (["diff", a, b], ["cat", *a.iterdir(), *b.iterdir()]),
        "`validate`": (["validate", a], ["cat", *a.iterdir()]),
        "`convert` to one file": (["convert", a, made], ["cp", "-r", a, out]),
    }
    _against_the_script(race, "60,000 tensors", {name: (job, job, limit) for name, (job, limit) in jobs.items()})


def most_tensors(data, out, race):
    folder = make("many_tensors", data)
    table("small tensors", "20,000", "200,000", "growth")
    for ending, label in (("", "shards"), (".pt", "a .pt")):
        small, large = (
            {"`inspect`": ["inspect", a]} | _commands(a, b, out)
            for a, b in ([folder / f"{count}-a{ending}", folder / f"{count}-b"] for count in (20_000, 200_000))
        )
        for name in ("`inspect`", "`diff`", "`convert`") if ending else small:
            _growth(race, f"{label}, {name}", small[name], large[name], warm_up=False)


def cold(data, out, race):
    path = make("standard", data) / "a.pt"
    tool, cat = race({"ours": [*CKPTTOOL, "validate", path], "cat": ["cat", path]}, before=lambda: evict(path)).values()
    table("from a cold disk", "ckpttool", "`cat`", "ckpttool / `cat`")
    row("`validate`, 1.08 GB", tool, f"{cat.seconds:.2f} s", f"{tool.seconds / cat.seconds:.1f}x")


def main():
    sections = {
        each.__name__: each
        for each in (rivals, values, dtypes, cold, listing, many_tensors, most_tensors, one_tensor, tenfold)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "ckpttool-benchmark"))
    parser.add_argument("--out", default="/dev/shm" if Path("/dev/shm").is_dir() else None, help="where outputs go")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - sections.keys():
        parser.error(f"there is no section {unknown.pop()}")
    compileall.compile_dir(HERE.parent / "ckpttool", quiet=1)  # As installing does.
    print(f"{machine()}; medians of {arguments.repeats}")
    with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
        out = Path(scratch, "out")
        timed = partial(race, repeats=arguments.repeats, exits=(0, 1), before=lambda: empty(out))
        for name in arguments.sections or sections:
            sections[name](arguments.data, out, timed)


if __name__ == "__main__":
    main()
