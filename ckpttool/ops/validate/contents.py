"""The checks that every checkpoint gets: its files, its checksums and its values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from ckpttool.adapters.common.optimizer_names import described
from ckpttool.adapters.registry import adapter_of
from ckpttool.compute.scan import NonFinite, Scan, can_be_nonfinite, scan
from ckpttool.compute.selection import matches
from ckpttool.containers.zip import Directory, Member
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.lazy import Joined
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor, blobs_outside_tables, files_of, forms_of
from ckpttool.ops.digests import mismatches, recorded_digests
from ckpttool.ops.soundness import is_by_design
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, Outcomes
from ckpttool.ops.validate.side_files import side_file_errors
from ckpttool.ops.validate.zeros import check_zeros


def check_structure(checkpoint: Checkpoint) -> Iterator[Check]:
    outcomes = Outcomes(checkpoint.path, "structure")
    faults = [outcomes.error(problem.error) for problem in checkpoint.problems]
    faults += map(outcomes.error, side_file_errors(checkpoint))
    if checkpoint.unfinished:
        faults.append(outcomes.failed("incomplete", f"the save did not finish: {checkpoint.unfinished}"))
    if hollow := [tensor.name for tensor in checkpoint.tensors if tensor.layout == "meta"]:
        message = f"no data in {some(hollow)}: saved from the meta device. Load the weights before saving."
        faults.append(outcomes.failed("no_data", message, hollow))
    # One file may be a checkpoint's optimizer or random state by itself, but a folder has to hold a model.
    needed = checkpoint.by_role("model") if checkpoint.path.is_dir() else checkpoint.tensors
    if not needed and not checkpoint.problems:
        faults.append(outcomes.failed("no_checkpoint", "it can be read, but holds no weights"))
    summary = f"{plural(len(checkpoint.files), 'file')} whole, with {plural(len(checkpoint.tensors), 'tensor')}"
    yield from faults or [outcomes.passed(f"{summary} ({checkpoint.format})")]


def check_framework_rules(checkpoint: Checkpoint) -> Iterator[Check]:
    try:
        for finding in adapter_of(checkpoint).checks(checkpoint):
            yield Check(checkpoint.path, finding.check, finding.status, finding.cause, finding.message)
    except CheckpointError as error:
        yield Outcomes(checkpoint.path, "structure").error(error)


def check_digests(checkpoint: Checkpoint, quick: bool, resources: Resources) -> Iterator[Check]:
    outcomes = Outcomes(checkpoint.path, "digest")
    try:
        digests = recorded_digests(checkpoint)
        faults = mismatches(digests, resources) if digests and not quick else []
    except CheckpointError as error:
        faults = [error]
    if faults:
        yield from map(outcomes.error, faults)
    elif digests and quick:
        yield outcomes.skipped("quick", "--quick does not hash files")
    elif digests:
        files, keepers = {digest.file for digest in digests}, list(dict.fromkeys(digest.keeper for digest in digests))
        with_weights = files_of(checkpoint.tensors)
        bare = sorted(path.name for path in with_weights - files)
        rest = f"; there is none for {some(bare)}" if bare else ""
        yield outcomes.passed(f"no mismatch in the hash of {plural(len(files), 'file')}, by {some(keepers)}{rest}")


def check_values(
    checkpoint: Checkpoint,
    tensors: Sequence[Tensor],
    allowed: Sequence[str],
    quick: bool,
    resources: Resources,
    on_scan: Callable[[Checkpoint, Scan], None] | None = None,
) -> Iterator[Check | Note]:
    """The CRCs of the whole checkpoint, and NaN, Inf and holes in `tensors`. `allowed` globs excuse NaN and Inf."""
    crcs, values = Outcomes(checkpoint.path, "crc"), Outcomes(checkpoint.path, "nonfinite")
    # What each check comes to if the scan finds nothing.
    clean = [_sound_crcs(crcs, checkpoint), _sound_values(values, checkpoint, tensors)]
    if quick:
        for outcomes, check in zip((crcs, values), clean, strict=True):
            yield check if check.cause == NOT_APPLICABLE else outcomes.skipped("quick", "--quick does not read values")
        return
    try:
        found = scan(checkpoint, tensors, resources)
    except CheckpointError as error:
        in_checksummed_data = isinstance(error, DamagedError) and checkpoint.checksummed
        stopped, other = (crcs, values) if in_checksummed_data else (values, crcs)
        yield stopped.error(error)
        yield other.skipped("unreadable", "the data could not be read to its end")
        return
    if on_scan is not None:
        on_scan(checkpoint, found)
    yield _crc_failure(crcs, found) if found.crc_errors else clean[0]
    yield _nonfinite(values, checkpoint, found, allowed, clean[1])
    yield from check_zeros(checkpoint, found)


def _crc_failure(outcomes: Outcomes, found: Scan) -> Check:
    first, *rest = found.crc_errors
    failure = outcomes.error(first)
    also = f" {plural(len(rest), 'more record')} changed too." if rest else ""
    details = tuple(f"{error.path}: {error.detail}" for error in found.crc_errors)
    return replace(failure, message=failure.message + also, details=details)


def _nonfinite(outcomes: Outcomes, checkpoint: Checkpoint, found: Scan, allowed: Sequence[str], clean: Check) -> Check:
    unmeant = [each for each in found.nonfinite if not is_by_design(each)]
    bad = [each for each in unmeant if not any(matches(each.tensor.name, glob) for glob in allowed)]
    if bad:
        kinds = " and ".join(kind for kind in ("NaN", "Inf") if any(getattr(each, kind.lower()) for each in bad))
        message = (
            f"{kinds} in {plural(len(bad), 'tensor')}: {some([described(checkpoint, each.tensor) for each in bad])}"
        )
        return outcomes.failed("nonfinite", message, (_counts(checkpoint, each) for each in bad))
    if not found.nonfinite:
        return clean
    excused = {
        "that --allow-nonfinite names": len(unmeant),
        "with Inf by design, such as a mask or a bound": len(found.nonfinite) - len(unmeant),
    }
    message = f"{clean.message}, except {' and '.join(f'{count:,} {why}' for why, count in excused.items() if count)}"
    return replace(
        clean, message=message, details=(*clean.details, *(_counts(checkpoint, each) for each in found.nonfinite))
    )


def _counts(checkpoint: Checkpoint, found: NonFinite) -> str:
    name = described(checkpoint, found.tensor)
    counts = " and ".join(f"{count:,} {kind}" for count, kind in ((found.nan, "NaN"), (found.inf, "Inf")) if count)
    return f"{name} ({found.tensor.role}): {counts} of {plural(found.tensor.numel, 'value')}"


def _sound_crcs(outcomes: Outcomes, checkpoint: Checkpoint) -> Check:
    records = {blob.enclosing()[0] for blob in blobs_outside_tables(checkpoint.tensors)}
    tables = {form.table for form in forms_of(checkpoint.tensors) if form.table}
    records |= {table.file.enclosing()[0] for table in tables if not table.has_checksums}
    partly = {table for table in tables if isinstance(table, Directory) and not all(table.crcs)}
    rows = (t.form.table.blob(t.origin) for t in checkpoint.tensors if partly and t.form.table in partly)
    bare = {r.path.name for r in chain(records, rows) if r.crc is None and r.size and isinstance(r, Member)}
    if bare:
        return outcomes.skipped("no_checksums", f"tensors in {some(sorted(bare))} were saved without their checksums")
    # A record that is opened on first use, as a distributed checkpoint's chunk is, is known only to its tensor.
    late = {record for record in records if record.crc is not None}
    late.difference_update(checkpoint.checksummed if late else ())
    checked = Joined(checkpoint.checksummed, list(late))
    if not checked:
        if any(problem.unreadable for problem in checkpoint.problems):
            return outcomes.skipped("unreadable", "the files that can be read store no checksums")
        return outcomes.skipped(NOT_APPLICABLE, "the format stores no checksums")
    others = {record.path for record in records} - {record.path for record in checked}
    rest = f"; there are none in {some(sorted(path.name for path in others))}" if others else ""
    return outcomes.passed(f"no mismatch in {plural(len(checked), 'checksum')}{rest}")


def _sound_values(outcomes: Outcomes, checkpoint: Checkpoint, tensors: Sequence[Tensor]) -> Check:
    count = sum(map(can_be_nonfinite, tensors))
    clean = f"no NaN or Inf in {plural(count, 'float tensor')}"
    if unread := [tensor.name for tensor in tensors if not tensor.has_data or tensor.dtype.block > 1]:
        return outcomes.skipped("unreadable", f"the values of {some(unread)} cannot be read; {clean}", unread)
    if any(problem.unreadable and {"model", "ema", "optimizer"} & {*problem.roles} for problem in checkpoint.problems):
        return outcomes.skipped("unreadable", f"part of the checkpoint cannot be read; {clean}")
    if checkpoint.quantization.errors:
        return outcomes.skipped("unreadable", f"the quantized weights cannot all be decoded; {clean}")
    if not tensors:
        return outcomes.skipped("nothing_selected", "no tensor is selected")
    return outcomes.passed(clean) if count else outcomes.skipped(NOT_APPLICABLE, "no tensor holds floats")
