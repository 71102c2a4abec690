"""What is released can only grow. Adding to the surface means adding lines to surface.txt; none may be removed."""

import dataclasses
import inspect
from pathlib import Path

import click
from support import FIXTURES

import ckpttool
from ckpttool.cli.main import cli as group

SNAPSHOT = Path(__file__).with_name("surface.txt")
# Their keys come from the checkpoint.
FREE_FORM = {"metrics", "config", "state", "metadata", "bytes_by_role"}
INTERNAL = {
    "Checkpoint.adapter", "Checkpoint.checksummed", "Checkpoint.loose", "Checkpoint.named_counters", "Entry.is_folder",
    "Entry.number", "Inspection.has_hashes", "Inspection.has_statistics", "Picks.metrics_asked", "Run.goals",
    "Run.logs", "Checkpoint.log_step", "RunListing.main_metrics",
}  # fmt: skip


def python_surface():
    for name in ckpttool.__all__:
        value = getattr(ckpttool, name)
        yield f"python {name}"
        if inspect.isfunction(value) or name == "Checkpointer":
            yield from (f"python {name}({parameter})" for parameter in inspect.signature(value).parameters)
        if dataclasses.is_dataclass(value):
            fields = {f"{name}.{field.name}" for field in dataclasses.fields(value) if field.repr}
            yield from (f"python {field}" for field in fields - INTERNAL)


def flags():
    context = click.Context(group)
    for name in group.list_commands(context):
        for option in group.get_command(context, name).params:
            yield from (f"flag {name} {flag}" for flag in option.opts if flag.startswith("-"))


def keys(value, prefix):
    if isinstance(value, list):
        for each in value:
            yield from keys(each, prefix)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{prefix}.{key}"
            if key not in FREE_FORM:
                yield from keys(each, f"{prefix}.{key}")


def json_keys(cli, out):
    run, model = FIXTURES / "graphcore/run", FIXTURES / "torch/training.pt"
    commands = [
        ["inspect", model, "--hash", "--stats", "--all"],
        ["diff", run / "step_8", run / "step_16"],
        ["validate", run / "step_8", "--config", run / "step_16"],
        ["convert", model, out / "all.pt", "--include", "model,other"],
        ["average", run, "--last", 2, "-o", out / "mean.pt"],
        ["ls", run],
        ["latest", run],
        ["best", run, "--metric", "Loss", "-o", out / "best.pt"],
        ["prune", run, "--keep", 1, "--dry-run"],
        ["report", run, "-o", out / "run.html"],
    ]
    for command in commands:
        yield from keys(cli(*command, "--json").json, f"json {command[0]} ")
    yield from keys(cli("inspect", out / "missing", "--json").json, "json failure ")


def test_the_surface_is_the_snapshot(cli, tmp_path):
    now = sorted({*python_surface(), *flags(), *json_keys(cli, tmp_path)})
    (tmp_path / "surface.txt").write_text("\n".join(now) + "\n")
    released = SNAPSHOT.read_text().splitlines()
    assert not set(released) - set(now), "these are released, and must keep working"
    assert now == released, f"if the additions are meant for good, copy {tmp_path / 'surface.txt'} over the snapshot"
