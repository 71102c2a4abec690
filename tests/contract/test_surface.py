"""What is released can only grow. Adding to the surface means adding lines to surface.txt; none may be removed."""

import dataclasses
import inspect
from functools import cached_property
from pathlib import Path
from types import FunctionType

import click
from support import FIXTURES, copy_of, cut_in_half

import ckpttool
from ckpttool.cli.main import cli as group

SNAPSHOT = Path(__file__).with_name("surface.txt")
MEMBERS = (FunctionType, property, cached_property)
# Their keys come from the checkpoint.
FREE_FORM = {"metrics", "config", "state", "metadata", "bytes_by_role"}
INTERNAL = {
    "Checkpoint.adapter", "Checkpoint.checksummed", "Checkpoint.loose", "Checkpoint.named_counters", "Entry.is_folder",
    "Entry.number", "Inspection.has_hashes", "Inspection.has_statistics", "Picks.metrics_asked", "Run.goals",
    "Run.logs", "Checkpoint.log_step", "RunListing.main_metrics", "Checkpoint.require_whole",
    "Checkpoint.resume_obstacle", "Entry.is_own", "Entry.position", "Policy.has_counting_rule", "Renaming.apply",
    "Run.series", "Selection.roles", "Tensor.placed", "Tensor.read_into", "Entry.is_closed",
    "Checkpoint.grouping", "Conversion.could_hold_state", "Renaming.flags", "Selection.view_of", "Transform.decodes",
    "Entry.was_resumable", "Diff.lazy_json", "Inspection.lazy_json", "Tensor.source", "Tensor.where",
    "Tensor.attributes", "Entry.condition",
}  # fmt: skip


def parameters(name, function):
    """With the place of each that can be given without its name."""
    named = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(named, start=1):
        if each.kind is each.KEYWORD_ONLY:
            yield f"python {name}({each.name})"
        elif each.kind is not each.VAR_KEYWORD:
            yield f"python {name}({place}: {each.name})"


def members(record):
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    found = {name: each for name, each in vars(record).items() if isinstance(each, MEMBERS) and name[0] != "_"}
    return found | {field.name: None for field in fields if field.repr}


def python_surface():
    for name in ckpttool.__all__:
        value = getattr(ckpttool, name)
        yield f"python {name}"
        if inspect.isfunction(value) or name == "Checkpointer":
            yield from parameters(name, value)
        for member, each in members(value).items() if inspect.isclass(value) and name != "DType" else ():
            if f"{name}.{member}" not in INTERNAL:
                yield f"python {name}.{member}"
                yield from parameters(f"{name}.{member}", each) if inspect.isfunction(each) else ()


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
    broken = copy_of(FIXTURES / "hf/trainer", out / "broken")
    cut_in_half(broken / "checkpoint-6/optimizer.pt")
    commands = [
        ["inspect", broken / "checkpoint-6", "--include", "model"],
        ["report", broken, "--drift", "-o", out / "drift.html"],
        ["inspect", model, "--hash", "--stats", "--all"],
        ["diff", run / "step_8", run / "step_16"],
        ["validate", run / "step_8", "--config", run / "step_16"],
        ["convert", model, out / "all.pt", "--include", "model,other"],
        ["average", run, "--last", 2, "-o", out / "mean.pt"],
        ["diff", run / "step_8", run / "step_16", "--files"],
        ["du", run, broken, "--duplicates"],
        ["ls", run],
        ["prune", FIXTURES / "hf/trainer", "--keep-optimizer", 1, "--dry-run"],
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
