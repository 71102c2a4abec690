"""The flags that say when two checkpoints count as the same."""

from __future__ import annotations

from ckpttool.cli.options import comma_separated, flag_group, together

_sameness = flag_group("What counts as the same")
tolerance_options = together(
    _sameness(
        "--allow",
        multiple=True,
        callback=comma_separated,
        metavar="rename,cast",
        help="Accept the same weights under other names (rename), in another dtype (cast), or both.",
    ),
    _sameness(
        "--atol", type=float, default=0.0, metavar="X", help="Accept floats that differ by up to X (default: 0)."
    ),
    _sameness(
        "--rtol",
        type=float,
        default=0.0,
        metavar="X",
        help="Accept floats that differ by up to X times the value in B, on top of --atol (default: 0).",
    ),
    _sameness(
        "--max-rel-l2",
        type=float,
        metavar="X",
        help="Accept a tensor if, taken as a whole, |A - B| / |A| is at most X. "
        "Use it for a quantized model: 0.1 accepts a change of 10%.",
    ),
)
