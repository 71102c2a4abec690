"""`keep_optimizer`, and resuming a run whose older saves have only their weights."""

import runpy

import pytest
from support import FIXTURES, copy_of, cut_in_half

import ckpttool
from ckpttool import Checkpointer, CheckpointError


def resumable(folder):
    return {each.step: each.resumable for each in ckpttool.ls(folder).checkpoints}


@pytest.fixture
def run(tmp_path, state):
    with Checkpointer(tmp_path, keep_optimizer=1) as checkpoints:
        for step in (1, 2, 3):
            state["optimizer"].step()
            checkpoints.save(step, state, metrics={"loss": step})
    return tmp_path


def test_only_the_newest_keeps_it(run, state, make_state, frozen):
    assert resumable(run) == {1: False, 2: False, 3: True}
    assert ckpttool.validate(run).ok
    other = make_state(2)
    assert Checkpointer(run).resume(other) == 3
    assert frozen(other) == frozen(state)


def test_a_stripped_save_gives_only_its_weights(run, state):
    checkpoints = Checkpointer(run, best={"loss": "min"})
    with pytest.raises(CheckpointError, match=r"no state for optimizer.*taken out.*only="):
        checkpoints.resume(state, source="best")
    assert checkpoints.resume(state, source="best", only=["model"]) == 1
    cut_in_half(run / "step_3/training_state.pt")
    with pytest.raises(CheckpointError, match="step_2 has only weights"):
        checkpoints.resume(state)
    with pytest.warns(UserWarning) as warned:
        assert checkpoints.resume(state, strict=False) == 2
    assert [each.message.args[0].code for each in warned] == ["passed_over", "missing_part"]


def test_sharded_saves_stay_whole(tmp_path):
    script = runpy.run_path(FIXTURES / "checkpointer/make_version_2.py")
    run, state = copy_of(FIXTURES / "checkpointer/sharded", tmp_path / "run"), script["build"]()
    with pytest.warns(UserWarning) as warned, Checkpointer(run, keep_optimizer=1) as checkpoints:
        for step in range(checkpoints.resume(state) + 1, 7):
            script["train_step"](state)
            checkpoints.save(step, state)
    assert [each.message.args[0].code for each in warned] == ["ranks_changed", "not_stripped"]
    assert resumable(run) == {2: True, 4: True, 5: False, 6: True}
    assert ckpttool.validate(run).ok
