from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import Subcommand, common_options, flag_group, printing, selection_options
from ckpttool.cli.output import Output
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.ops.validate import validate
from ckpttool.ops.validate.results import Validation
from ckpttool.render.validate import show_validation, validation_markdown
from ckpttool.storage.files import as_path, os_errors

_EXAMPLES = """
# Is this download whole, and free of NaN?
ckpttool validate my-model/
# Can training resume from the newest checkpoint, with this config?
ckpttool validate runs/a@latest --resumable --config train.yaml
# Check a whole run quickly in CI
ckpttool validate runs/a --quick --junit checkpoints.xml
"""
_strictness = flag_group("How strict to be")
_also = flag_group("Also check that")


@click.command(
    "validate", cls=Subcommand, short_help="Check checkpoints for damage, NaN and harmful pickles.", epilog=_EXAMPLES
)
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@_strictness("--quick", is_flag=True, help="Skip the checks that read every value: checksums, NaN, Inf and zeros.")
@_strictness("--strict", is_flag=True, help="Count a skipped check as failed, unless it does not apply to the format.")
@_strictness(
    "--allow-nonfinite", multiple=True, metavar="GLOB", help="Allow NaN and Inf in the tensors whose names match."
)
@_also("--resumable", is_flag=True, help="Optimizer state is there, and fits the weights.")
@_also("--against", metavar="CKPT", help="Names, shapes and dtypes are the same as in CKPT.")
@_also(
    "--config", metavar="FILE", help="Training can resume with this config. FILE is JSON, YAML, TOML or a checkpoint."
)
@_also(
    "--require", multiple=True, metavar="KEY", help="This field has the same value in the checkpoint and in --config."
)
@_also(
    "--model",
    metavar="MODULE:FACTORY",
    help="The weights load strictly into the model that this function builds. Needs torch.",
)
@_also("--fingerprint", metavar="HASH", help="The weights have this fingerprint, as `inspect --hash` prints it.")
@_also(
    "--weights-only",
    is_flag=True,
    help="torch.load(weights_only=True) accepts every class and function that the file names.",
)
@selection_options
@lora_options
@printing("--all", "everything", is_flag=True, help="List every check, and every tensor that fails one.")
@printing("--junit", metavar="FILE", help="Also write the results to FILE, as JUnit XML.")
@printing("--markdown", is_flag=True, help="Print Markdown, for a CI summary or a pull request.")
@common_options
def command(
    paths: tuple[str, ...], everything: bool, junit: str | None, markdown: bool, output: Output, **options: Any
) -> int:
    """Check the checkpoint or run folder at each PATH. It finds files that are missing or cut short, failed checksums,
    NaN, Inf, stretches of zeros, pickles that run commands, and weights that do not fit their own config.

    PATH defaults to the current folder. Exits 1 if a check fails, or if one that you asked for cannot run.
    """
    output.require_no_json(markdown)
    report = None if junit is None else _report_path(junit)
    try:
        result = validate(paths or ".", **options)
    except CheckpointError as error:
        _write_report(report, error)
        raise
    _write_report(report, result)
    if markdown:
        output.markdown(validation_markdown(result))
    else:
        output.result(result, partial(show_validation, everything=everything))
        output.notes(result.notes)
    return 0 if result.ok else 1


def _report_path(text: str) -> Path:
    """In `validate --junit *.pt`, the flag takes the first checkpoint for its value."""
    from ckpttool.storage.writing import require_vacant

    path = as_path(text)
    with os_errors(path):
        target = Path(os.path.realpath(path))  # A link stays one, and a URL is refused.
        require_vacant(path, overwrite=True)
        if target.is_file() and target.suffix.lower() != ".xml":
            with target.open("rb") as file:
                head = file.read(16)
            if head and not head.startswith((b"<?xml", b"<testsuite")):
                raise RefusedError(path, "exists", "--junit would overwrite this file", "Name an .xml file")
    return target


def _write_report(path: Path | None, outcome: Validation | CheckpointError) -> None:
    if path is not None:
        from ckpttool.render.junit import junit_error, junit_report
        from ckpttool.writers.one_file import write_whole

        report = junit_error(outcome) if isinstance(outcome, CheckpointError) else junit_report(outcome)
        write_whole(path, report, overwrite=True)
