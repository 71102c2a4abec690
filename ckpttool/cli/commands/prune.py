from __future__ import annotations

import sys
from typing import Any

import click

from ckpttool.cli.options import common_options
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


@click.command("prune", short_help="Delete the checkpoints that no rule keeps.")
@run_argument
@click.option(
    "--keep",
    type=int,
    metavar="N",
    help="Keep the N newest. With 0, keep only what is protected or what other rules select.",
)
@click.option("--keep-best", type=int, default=0, metavar="N", help="Keep the N best for each metric.")
@metric_option
@mode_option
@click.option("--drop-unscored", is_flag=True, help="With --keep-best, do not keep those that have no score.")
@click.option("--keep-every", type=float, metavar="STEPS", help="Keep the first at or after each multiple of STEPS.")
@click.option("--keep-within", type=Duration(), help="Keep those written this long before the newest, such as 2d.")
@click.option(
    "--keep-optimizer",
    type=int,
    metavar="N",
    help="Of those that stay, keep optimizer state in only the N newest. Given alone, it deletes no checkpoint.",
)
@click.option("--pin", multiple=True, metavar="GLOB", help="Keep those whose name matches (repeatable).")
@click.option("--order", type=click.Choice(["step", "time"]), help="What newest means in a reused folder.")
@click.option("--delete-broken", is_flag=True, help="Also delete incomplete and damaged checkpoints.")
@click.option("--grace", type=Duration(), default="1h", help="Spare broken ones changed this recently (default: 1h).")
@click.option("--delete-all", is_flag=True, help="Delete every checkpoint, protected ones too, but no doubtful series.")
@click.option("--recursive", "-r", is_flag=True, help="Prune each run under RUN by itself, by its own metric.")
@click.option("--quick", is_flag=True, help="Check only the structure of what stays, not its values.")
@click.option("--trash", metavar="DIR", help="Move checkpoints, and the originals of stripped files, here.")
@click.option("--dry-run", is_flag=True, help="Show the plan and delete nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Needed where there is no terminal.")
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
    """Delete the checkpoints in RUN that no rule keeps, after showing the plan.

    The rules apply to each training by itself. Files that only look like a series stay, and the plan says why. So do
    the newest sound save, best and last files, link targets and a final model.

    \b
    Examples:
      ckpttool prune runs/a --keep 3 --keep-best 1 --dry-run
      ckpttool prune runs --recursive --keep 2 --keep-every 10000 --yes
      ckpttool prune runs -r --keep-optimizer 1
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
