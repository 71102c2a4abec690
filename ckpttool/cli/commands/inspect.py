from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options, flag_group, selection_options
from ckpttool.cli.output import Output
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection
from ckpttool.model.resources import Resources
from ckpttool.ops.inspect import inspect
from ckpttool.ops.opening import is_a_run, load_target
from ckpttool.render.inspect import show_inspection
from ckpttool.storage.files import as_path

if TYPE_CHECKING:
    from ckpttool.model.run import Run

_EXAMPLES = """
# What is in this file?
ckpttool inspect model.pt
# Look at the values of the MLP weights in a run's newest checkpoint
ckpttool inspect runs/a@latest --stats --select '*.mlp.*'
# Get a model's fingerprint, for a script
ckpttool inspect my-model/ --hash --json
"""
_showing = flag_group("What to show")


@click.command("inspect", cls=Subcommand, short_help="Show what is in a checkpoint.", epilog=_EXAMPLES)
@click.argument("path", default=".")
@_showing("--all", "everything", is_flag=True, help="List every tensor, and the rest of the saved state.")
@_showing(
    "--stats",
    is_flag=True,
    help="Read the values, and show their min, max, mean, std, zeros, NaN, Inf and a histogram.",
)
@_showing(
    "--hash",
    "hashes",
    is_flag=True,
    help="Show each tensor's SHA-256, and a fingerprint of the model that is the same in every format.",
)
@selection_options
@lora_options
@common_options
def command(
    path: str,
    everything: bool,
    stats: bool,
    hashes: bool,
    base: str | None,
    merge_lora: bool,
    selection: Selection,
    output: Output,
    resources: Resources,
) -> None:
    """Show what is in the checkpoint at PATH, on one screen: its tensors, step, scores and config.

    If PATH is a run folder, list its checkpoints. PATH defaults to the current folder.
    """
    target = load_target(path, resources)
    if isinstance(target, tuple):
        if not target or stats or hashes or base is not None or merge_lora or selection != DEFAULT_SELECTION:
            raise is_a_run(as_path(path), target)
        _list_runs(as_path(path), target, everything, output)
        return
    folded = not (everything or output.as_json)
    result = inspect(
        target,
        stats=stats,
        hash=hashes,
        state=everything,
        folded=folded,
        base=base,
        merge_lora=merge_lora,
        selection=selection,
        resources=resources,
    )
    output.result(result, partial(show_inspection, everything=everything))


def _list_runs(path: Path, runs: tuple[Run, ...], everything: bool, output: Output) -> None:
    from ckpttool.ops.listing import listing_of
    from ckpttool.render.runs import show_listing

    listing = listing_of(path, runs)
    output.result(listing, partial(show_listing, everything=everything))
    output.notes(listing.notes)
