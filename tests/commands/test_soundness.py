"""Every command means the same by a sound save."""

import pytest
import torch
from support import flip_bit_in, raw_bytes
from support.trainings import RUINS, Walk, going, series

import ckpttool
from ckpttool import Policy

every_ruin = pytest.mark.parametrize(("said", "spoil"), RUINS.items(), ids=RUINS)


def ruined_run(folder, spoil):
    """Steps 1 to 3 are sound. Steps 4 and 5 are not, and have the best scores."""
    walk = Walk()
    for step in range(1, 6):
        walk.save(folder / f"step_{step}.pt", step=step, val_loss=1 / step, spoil=spoil if step > 3 else None)
    return folder


@every_ruin
def test_prune_latest_and_validate(tmp_path, cli, said, spoil):
    run = ruined_run(tmp_path, spoil)
    assert going(run, Policy(keep=2)) == ["step_1.pt"]
    assert {"step_3.pt", "step_5.pt"}.isdisjoint(going(run, Policy(keep=0, keep_best=1)))
    done = cli("latest", "--valid", run)
    assert (done.out, said in done.err, ckpttool.open(f"{run}@valid").step) == (f"{run / 'step_3.pt'}\n", True, 3)
    first_line = cli("validate", run).out.splitlines()[0]
    assert first_line.startswith(
        f"FAILED: 2 of 5 checkpoints; last sound at step 3 (step_3.pt); first bad at step 4 (step_4.pt): {said}"
    )
    health = cli("validate", run, "--json").json["runs"][0]
    assert (health["last_sound"]["step"], health["first_bad"]["step"]) == (3, 4)


@pytest.mark.parametrize("said", ["NaN in b.weight", "Inf in a.bias", "only zeros in a.weight"])
def test_best_and_average_refuse_unsound_weights_by_name(tmp_path, cli, said):
    run, out = ruined_run(tmp_path / "run", RUINS[said]), tmp_path / "out.safetensors"
    for command in (("best", run), ("average", run, "--last", 3)):
        error = cli(*command, "-o", out, "--json").json["error"]
        assert (error["cause"], said in error["message"], out.exists()) == ("unsound", True, False)


def test_best_extracts_sound_weights_from_beside_a_ruined_optimizer(tmp_path, cli):
    run = ruined_run(tmp_path / "run", RUINS["NaN in exp_avg of b.weight"])
    assert cli("best", run, "-o", tmp_path / "out.safetensors").code == 0


@pytest.mark.parametrize("value", [float("-inf"), 0.0])
def test_a_constant_mask_is_no_damage(tmp_path, cli, value):
    def masked(tree):
        tree["model"]["attention.mask"] = torch.full((4, 4), value).triu(1)

    series(tmp_path, "step_{}.pt", (1, 2, 3), counter="step", spoil=masked)
    assert (going(tmp_path), ckpttool.latest(tmp_path, valid=True).path.name) == (
        ["step_1.pt", "step_2.pt"],
        "step_3.pt",
    )
    assert cli("validate", tmp_path).code == 0


def test_a_run_with_no_sound_save(tmp_path, cli):
    series(tmp_path, "step_{}.pt", (1, 2), counter="step", spoil=RUINS["Inf in a.bias"])
    done = cli("latest", "--valid", tmp_path)
    assert (done.code, "no sound checkpoint" in done.err, going(tmp_path)) == (1, True, [])


def test_a_ruined_save_is_no_milestone(tmp_path):
    walk = Walk()
    for step in (10, 11, 12, 20):
        walk.save(tmp_path / f"step_{step}.pt", step=step, spoil=RUINS["NaN in b.weight"] if step == 10 else None)
    assert going(tmp_path, Policy(keep_every=10)) == ["step_12.pt"]


def test_a_companion_is_checked_too(tmp_path):
    walks = {"G": Walk(), "D": Walk(8)}
    for name, walk in walks.items():
        series(tmp_path, name + "_step{}.pt", (1, 2, 3), walk, counter="step")
    flip_bit_in(tmp_path / "D_step3.pt", raw_bytes(walks["D"].weights["a.weight"]))
    assert ckpttool.latest(tmp_path, valid=True).path.name == "G_step2.pt"
    assert [check.path.name for check in ckpttool.validate(tmp_path).failures] == ["D_step3.pt"]


def test_plain_latest_notes_a_nan_score(tmp_path):
    series(tmp_path, "epoch_{}.pt", (1, 2), val_loss=float("nan"))
    assert [note.code for note in ckpttool.latest(tmp_path).notes] == ["nan_score"]


def test_optimizer_state_is_named_by_its_weight_only_where_that_is_certain(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    groups = [[each.weight for each in model], [model[1].bias]]
    optimizer = torch.optim.Adam([{"params": each} for each in groups])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    for parameter in (model[1].weight, model[1].bias):
        optimizer.state[parameter]["exp_avg"].fill_(float("nan"))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    (failure,) = ckpttool.validate(tmp_path / "last.pt").failures
    assert failure.message.endswith("exp_avg of 1.weight, optimizer/state/3/exp_avg")


@pytest.mark.parametrize("ruin", ["NaN", "Inf", "zeros", "optimizer"])
def test_the_checkpointer_keeps_and_resumes_from_the_last_sound_save(tmp_path, ruin):
    def loop():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state = loop()
    model, optimizer = state.values()
    with pytest.warns(UserWarning, match="does not pass"), ckpttool.Checkpointer(tmp_path, keep=1) as saver:
        for step in (1, 2, 3, 4):
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step()
            if step == 2:
                sound = model[0].weight.clone()
            elif step > 2:
                targets = {"NaN": model[0].weight, "Inf": model[1].running_var, "zeros": model[0].weight}
                target = targets.get(ruin, optimizer.state[model[0].weight]["exp_avg"])
                target.data.fill_({"Inf": float("inf"), "zeros": 0.0}.get(ruin, float("nan")))
            saver.save(step, state)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step_2", "step_4"]
    state = loop()
    with pytest.warns(UserWarning, match="passed over .*step_4, which is not sound"):
        ckpttool.Checkpointer(tmp_path).resume(state)
    assert torch.equal(state["model"][0].weight, sound)


def test_latest_valid_accounts_for_every_save_that_it_passes_over(tmp_path):
    for step in range(1, 7):
        weight = torch.full((4, 4), 1.0 if step == 1 else float("nan"))
        torch.save({"model": {"fc.weight": weight}, "step": step}, tmp_path / f"step_{step}.pt")
    newest, between, first_bad = ckpttool.latest(tmp_path, valid=True).notes
    assert "step_6.pt" in newest and "3 more" in between and "step_2.pt" in first_bad
