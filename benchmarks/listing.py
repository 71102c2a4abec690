"""The commands that list runs: how they grow with the folder, and what unrelated files cost them."""

from harness import CKPTTOOL, make, row, table

PRUNE = ["prune", "--keep", "2", "--dry-run"]
UNRELATED = {
    "pickle": "a pickle of 1,600,000 records",
    "arrays": "a pickle of 200,000 small arrays",
    "tensors": "a torch file of 100,000 small tensors",
    "zip": "a zip of 200,000 pictures",
    "hdf5": "an HDF5 file of 50,000 datasets",
    "events": "an event log of 500,000 scores",
    "images": "a folder of 500,000 pictures",
}


def _tenfold(race, title, small, large, commands):
    table(title, f"{int(small.name):,}", f"{int(large.name):,}", "growth")
    for command in commands:
        before, after = race({size: [*CKPTTOOL, *command, size] for size in (small, large)}, warm_up=False).values()
        row(f"`{' '.join(command)}`", before, after, f"{after.seconds / before.seconds:.1f}x")


def listing(data, out, race):
    folder = make("listing", data)
    saves, best_files, sweeps = (folder / name for name in ("saves", "best_files", "sweeps"))
    _tenfold(race, "saves in a run", saves / "100", saves / "1000", [["ls"], ["best"], PRUNE, ["du"]])
    _tenfold(race, "saves in a run", saves / "1000", saves / "10000", [["latest"], ["ls"]])
    _tenfold(race, "saves, and as many best files", best_files / "30", best_files / "300", [["latest"], ["ls"], PRUNE])
    _tenfold(race, "runs of five saves", sweeps / "100", sweeps / "1000", [["du"], [*PRUNE, "-r"]])
    table("three saves, beside", "`latest`", "`ls`", "`prune`", "`du`")
    folders = {"nothing": saves / "3"} | {what: folder / "unrelated" / name for name, what in UNRELATED.items()}
    for what, run in folders.items():
        row(what, *race({each[0]: [*CKPTTOOL, *each, run] for each in (["latest"], ["ls"], PRUNE, ["du"])}).values())
