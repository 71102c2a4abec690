"""What the plan of a long run shows."""

import torch
from support import cut_in_half


def test_a_stretch_of_saves_that_no_rule_touches_is_folded(cli, tmp_path):
    for step in range(1, 31):
        torch.save(
            {"model": {"fc.weight": torch.full((4, 4), 1 + step / 100)}, "step": step}, tmp_path / f"step_{step}.pt"
        )
    cut_in_half(tmp_path / "step_20.pt")
    command = ("prune", tmp_path, "--delete-broken", "--grace", "0s", "--dry-run")
    rows = [line.split()[:2] for line in cli(*command).out.splitlines() if line.startswith(("  keep", "  delete"))]
    assert rows[:4] == [["keep", "step_1.pt"], ["keep", "17"], ["keep", "step_19.pt"], ["delete", "step_20.pt"]]
    assert len(cli(*command, "--json").json["keep"]) == 29
