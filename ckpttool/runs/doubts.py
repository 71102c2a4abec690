"""Signs in the files themselves that the numbers in a series' names count no saves."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ckpttool.adapters.common.filenames import parse_name
from ckpttool.model.errors import CheckpointError
from ckpttool.runs.examine import Candidate
from ckpttool.storage.files import open_file

Numbered = Sequence[tuple[Candidate, float]]
_SIZES_ARE_MULTIPLES_OF = 16  # As 224, 256, 384 and 512 are.


def is_contradicted(members: Numbered) -> bool:
    """For names that say what they count, which only plain evidence overrules."""
    readable = [(each, number) for each, number in members if each.summary is not None]
    recorded = {(each.recorded("step"), _epoch_if_counted(each)) for each, _ in readable}
    # Different models that all ended at one step, as `warmup_step100` and `warmup_step200` do, are a sweep.
    if len(recorded) == 1 and recorded != {(None, None)} and len({number for _, number in readable}) > 1:
        return len({_ends_of_files(each) for each, _ in readable}) > 1
    # The 0.91 of `checkpoint_0.91.pt` is likelier a loss than a count.
    return any(n * 4 % 1 and n not in (each.recorded("step"), each.recorded("epoch")) for each, n in readable)


def _epoch_if_counted(candidate: Candidate) -> float | None:
    """Many steps are saved within one epoch, so it is evidence only on a name that counts epochs."""
    facts = parse_name(candidate.name)
    return candidate.recorded("epoch") if facts.step is None and facts.epoch is not None else None


def is_doubtful(members: Numbered) -> bool:
    """For numbers that are epochs only by a framework's custom: `unet_256` and `unet_512` are two models."""
    whole = sorted(((each, n) for each, n in members if each.entry.status == "complete"), key=lambda pair: pair[1])
    if is_contradicted(whole) or len({each.structure for each, _ in whole}) > 1:
        return True
    numbers = sorted(number for _, number in members)
    steps = [(step, n) for each, n in whole if n and (step := each.recorded("step"))]
    epoch_lengths = {divmod(step, n) for step, n in steps}
    is_borne_out = len(epoch_lengths) == 1 and epoch_lengths.pop()[1] == 0
    if is_borne_out or any(b == a + 1 for a, b in pairwise(numbers)):
        return False
    falls = any(later < earlier for (earlier, _), (later, _) in pairwise(steps))
    return falls or all(number and number % _SIZES_ARE_MULTIPLES_OF == 0 for number in numbers)


def _ends_of_files(candidate: Candidate) -> object:
    """Enough to tell mere copies of one checkpoint: a zip ends with the checksums of all that it holds."""
    try:
        return hash(tuple(blob.read(max(blob.size - (1 << 16), 0)) for blob in map(open_file, candidate.entry.files)))
    except CheckpointError:
        return candidate.name
