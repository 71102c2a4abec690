from __future__ import annotations

import sys
from typing import Any

import click

from ckpttool.cli.options import Subcommand, common_options, flag_group
from ckpttool.cli.output import Output
from ckpttool.cli.run_options import (
    Duration,
    metric_option,
    metrics_file_option,
    mode_option,
    pattern_option,
    run_argument,
)
from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Resources
from ckpttool.ops.prune.operation import prune
from ckpttool.ops.prune.plan import PrunePlan
from ckpttool.ops.prune.policy import Policy
from ckpttool.render.prune import show_applied, show_plan
from ckpttool.render.screen import Screen

_EXAMPLES = """
# See what keeping the 3 newest and the best would delete
ckpttool prune runs/a --keep 3 --keep-best 1 --dry-run
# Prune every run, without asking
ckpttool prune runs --recursive --keep 2 --keep-every 10000 --yes
# Keep every checkpoint, but optimizer state only in the newest
ckpttool prune runs/a --keep-optimizer 1
"""
_keeping = flag_group("What to keep")
_applying = flag_group("Applying the plan")
_deleting = flag_group("Deleting more")


@click.command("prune", cls=Subcommand, short_help="Delete the checkpoints that no rule keeps.", epilog=_EXAMPLES)
@run_argument
@_keeping(
    "--keep",
    type=int,
    metavar="N",
    help="Keep the N newest. With 0, keep only protected checkpoints and those that other rules select.",
)
@_keeping(
    "--keep-best",
    type=int,
    default=0,
    metavar="N",
    help="Keep the N best for each metric, and those that have no score.",
)
@_keeping(
    "--keep-every", type=float, metavar="STEPS", help="Keep one every STEPS steps: the first at or after each multiple."
)
@_keeping(
    "--keep-within", type=Duration(), help="Keep those written up to this long before the newest one, as in 12h or 2d."
)
@_keeping("--pin", multiple=True, metavar="GLOB", help="Keep those whose names match.")
@_keeping(
    "--keep-optimizer",
    type=int,
    metavar="N",
    help="Remove the optimizer state from all that stay, except the N newest. Given alone, it deletes no checkpoint.",
)
@_keeping(
    "--order",
    type=click.Choice(["step", "time"]),
    help="If a folder was used for a second training: whether newest means the highest step or the latest file time.",
)
@_applying("--dry-run", is_flag=True, help="Show the plan, and delete nothing.")
@_applying("--yes", "-y", is_flag=True, help="Do not ask first. Needed in scripts and cron jobs.")
@_applying("--recursive", "-r", is_flag=True, help="Prune every run under RUN, each by itself.")
@_applying("--trash", metavar="DIR", help="Move files into DIR instead of deleting them.")
@_applying(
    "--quick", is_flag=True, help="Do not read the values of what stays. A NaN or a failed checksum then goes unseen."
)
@metric_option
@mode_option
@_deleting("--drop-unscored", is_flag=True, help="Do not let --keep-best keep checkpoints that have no score.")
@_deleting("--delete-broken", is_flag=True, help="Also delete incomplete and damaged checkpoints.")
@_deleting(
    "--grace",
    type=Duration(),
    default="1h",
    help="Spare a broken checkpoint that changed this recently, as it may still be being saved (default: 1h).",
)
@_deleting(
    "--delete-all",
    is_flag=True,
    help="Delete every checkpoint, protected ones too. Files that only look like a series still stay.",
)
@pattern_option
@metrics_file_option
@common_options
def command(
    run: str,
    recursive: bool,
    quick: bool,
    trash: str | None,
    dry_run: bool,
    yes: bool,
    patterns: tuple[str, ...],
    metrics_file: str | None,
    output: Output,
    resources: Resources,
    **rules: Any,
) -> None:
    """Delete the checkpoints in the folder RUN that no rule keeps. It shows the plan and asks first. RUN defaults to
    the current folder.

    A checkpoint stays if any rule keeps it. Some are protected, and stay without a rule: the newest sound one, files
    such as best.pt and last.pt, the targets of links, and a final model.

    If RUN holds several trainings, the rules apply to each by itself. Files that only look like a series stay, and
    the plan says why.
    """
    plan = prune(
        run,
        Policy(**rules),
        recursive=recursive,
        quick=quick,
        trash=trash,
        patterns=patterns,
        metrics_file=metrics_file,
        resources=resources,
    )
    has_work = bool(plan.delete or plan.strip)
    must_ask = has_work and not (dry_run or yes)
    if not output.as_json:
        output.result(plan, show_plan)
    elif must_ask:
        show_plan(Screen(sys.stderr), plan)
    in_the_plan = () if output.as_json else {doubt.cause for doubt in plan.skipped}
    output.notes(note for note in plan.notes if note.code not in in_the_plan)
    if must_ask:
        _confirm(plan)
    if not dry_run:
        plan = plan.apply()
    if output.as_json or (plan.applied and has_work):
        output.result(plan, show_applied)


def _confirm(plan: PrunePlan) -> None:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        detail = "nothing was deleted, as there is no terminal to ask on"
        raise RefusedError(plan.path, "confirmation_needed", detail, "Add --yes to apply this plan")
    if not click.confirm("Apply this plan?", err=True):
        raise RefusedError(plan.path, "declined", "nothing was deleted", "Change the rules, and run it again")
