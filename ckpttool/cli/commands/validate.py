from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.lora_options import lora_options
from ckpttool.cli.options import common_options, selection_options
from ckpttool.cli.output import Output
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.ops.validate import validate
from ckpttool.ops.validate.results import Validation
from ckpttool.render.validate import show_validation, validation_markdown
from ckpttool.storage.files import as_path, os_errors

_ALLOW_HELP = "Allow NaN and Inf in the tensors that match (repeatable)."
_MODEL_HELP = "The weights load strictly into the model that this function builds (needs torch)."


@click.command("validate", short_help="Check checkpoints, and exit 1 if a check fails.")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--config", metavar="FILE", help="It can be resumed under this config: JSON, YAML, TOML or a checkpoint.")
@click.option("--require", multiple=True, metavar="KEY", help="This field of --config must match too (repeatable).")
@click.option("--against", metavar="CKPT", help="It has the names, shapes and dtypes of this checkpoint.")
@click.option("--model", metavar="MODULE:FACTORY", help=_MODEL_HELP)
@click.option("--resumable", is_flag=True, help="Optimizer state is there, and fits the weights.")
@click.option("--fingerprint", metavar="HASH", help="The weights have this fingerprint, from `inspect --hash`.")
@click.option("--weights-only", is_flag=True, help="torch.load(weights_only=True) allows all that its pickles name.")
@click.option("--quick", is_flag=True, help="Skip the checks that read every value: checksums, NaN, Inf and holes.")
@click.option("--strict", is_flag=True, help="Fail on any skipped check that applies to the format.")
@click.option("--allow-nonfinite", multiple=True, metavar="GLOB", help=_ALLOW_HELP)
@click.option("--all", "everything", is_flag=True, help="List every check, and every tensor at fault.")
@click.option("--junit", metavar="FILE", help="Also write the results as JUnit XML.")
@click.option("--markdown", is_flag=True, help="Print Markdown, for a CI summary or a pull request.")
@lora_options
@selection_options
@common_options
def command(
    paths: tuple[str, ...], everything: bool, junit: str | None, markdown: bool, output: Output, **options: Any
) -> int:
    """Check the checkpoints and run folders at each PATH: whole files, checksums, NaN, Inf, holes of zeros, pickles
    that run commands, and the weights against their own config.
    Exits 1 if a check fails, or if one that was asked for cannot run.

    \b
    Examples:
      ckpttool validate my-model/
      ckpttool validate run/ --quick --junit checkpoints.xml
      ckpttool validate run@latest --resumable --config train.yaml
      ckpttool validate adapter/ --base base-model/
      ckpttool validate model.pt --model models.gpt:build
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
