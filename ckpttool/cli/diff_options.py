"""The flags that say when two checkpoints count as the same."""

from __future__ import annotations

import click

from ckpttool.cli.options import comma_separated

atol_option = click.option(
    "--atol", type=float, default=0.0, metavar="X", help="Floats are close if |a - b| <= atol + rtol * |b|."
)
rtol_option = click.option(
    "--rtol", type=float, default=0.0, metavar="X", help="The relative tolerance. Both default to 0."
)
max_rel_l2_option = click.option(
    "--max-rel-l2", type=float, metavar="X", help="A tensor is close if |A - B| / |A| is at most X, such as 0.1."
)
allow_option = click.option(
    "--allow", multiple=True, callback=comma_separated, metavar="rename,cast", help="Accept other names or dtypes."
)
