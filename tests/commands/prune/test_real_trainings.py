"""A tree that Trainer, Lightning, accelerate and a plain loop wrote is stripped, and each framework takes it back."""

import itertools
import os
import shutil

import pytest
import torch
from support.run_folders import contents
from support.stripping import is_killed_at, listed

import ckpttool
from ckpttool import Policy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

SAVES, WIDTH = 8, 64
X = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 256), torch.nn.Tanh(), torch.nn.Linear(256, WIDTH))


def update(model, optimizer):
    optimizer.zero_grad()
    (loss := (model(X) - X).square().mean()).backward()
    optimizer.step()
    return loss.item()


def updates_of(optimizer):
    return int(next(iter(optimizer.state.values()))["step"])


def plain(run, until, start=None):
    model, done = network(), 0
    optimizer = torch.optim.Adam(model.parameters())
    if start:
        saved = torch.load(start)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
    run.mkdir(exist_ok=True)
    for epoch in range(done + 1, until + 1):
        facts = {"val_loss": update(model, optimizer), "epoch": epoch}
        state = {"optimizer": optimizer.state_dict(), "model": model.state_dict(), **facts}
        torch.save(state, run / f"epoch_{epoch}.pt")
    return updates_of(optimizer)


def with_accelerate(run, until, start=None):
    accelerator, model = accelerate.Accelerator(cpu=True), network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    if start:
        accelerator.load_state(start)
    for step in range(updates_of(optimizer) + 1 if start else 1, until + 1):
        update(model, optimizer)
        accelerator.save_state(run / f"step_{step}")
    return updates_of(optimizer)


class Module(lightning.LightningModule):
    def __init__(self, rate=1e-3):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch, _):
        self.log("loss", loss := (self.net(batch) - batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def with_lightning(run, until, start=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(run, monitor="loss", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=until, callbacks=[saver], accelerator="cpu", **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(X, batch_size=8), ckpt_path=start)
    return updates_of(trainer.optimizers[0])


def with_trainer(run, until, start=None):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=WIDTH, n_layer=1, n_head=2)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 8))]
    arguments = transformers.TrainingArguments(
        run, max_steps=until, save_steps=1, eval_strategy="steps", eval_steps=1, learning_rate=1e-3,
        lr_scheduler_type="constant", use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data
    )
    trainer.train(resume_from_checkpoint=start and str(start))
    return updates_of(trainer.optimizer)


def accelerate_weights(path):
    accelerate.load_checkpoint_in_model(model := network(), path)
    return model.state_dict()


TRAININGS = {
    "plain": (plain, lambda path: torch.load(path)["model"]),
    "accelerate": (with_accelerate, accelerate_weights),
    "lightning": (with_lightning, lambda path: Module.load_from_checkpoint(path).state_dict()),
    "trainer": (with_trainer, lambda path: transformers.GPT2LMHeadModel.from_pretrained(path).state_dict()),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    tree = tmp_path_factory.mktemp("original")
    for name, (train, _) in TRAININGS.items():
        train(tree / name, SAVES)
    return tree


def test_over_half_is_freed_nothing_else_changes_and_each_run_resumes(original, tmp_path, cli):
    tree = shutil.copytree(original, tmp_path / "tree")
    plan = cli("prune", tree, "-r", "--keep-optimizer", 1, "--yes", "--json").json

    before, after = (sum(map(len, contents(each).values())) for each in (original, tree))
    assert plan["bytes"] == before - after > before / 2
    assert (len(plan["strip"]), plan["delete"], plan["skipped"]) == (len(TRAININGS) * (SAVES - 1), [], [])
    assert listed(tree) == listed(original)
    for name, (train, load) in TRAININGS.items():
        oldest, *_, newest = ckpttool.ls(tree / name).checkpoints
        assert not oldest.resumable and cli("latest", tree / name).out.strip() == str(newest.path)
        torch.testing.assert_close(load(oldest.path), load(original / name / oldest.name), rtol=0, atol=0)
        assert train(tree / name, SAVES + 1, newest.path) == SAVES + 1  # A fresh optimizer would have counted 1.
        assert [entry.status for entry in ckpttool.ls(tree / name).checkpoints] == ["complete"] * (SAVES + 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("name", TRAININGS)
def test_the_framework_loads_the_save_after_a_kill_at_any_step(original, tmp_path, name):
    *older, save, _ = ckpttool.ls(original / name).checkpoints
    load, others = TRAININGS[name][1], shutil.ignore_patterns(*(each.name for each in older))
    two = shutil.copytree(original / name, tmp_path / "two", ignore=others)
    weights, listing = load(save.path), listed(two)
    for number in itertools.count():
        run = shutil.copytree(two, tmp_path / str(number))
        was_killed = is_killed_at(number, ckpttool.prune(run, Policy(keep_optimizer=1), quick=True))
        assert listed(run) == listing
        torch.testing.assert_close(load(run / save.name), weights, rtol=0, atol=0)
        if not was_killed:
            break
    assert number > 8 and [entry.resumable for entry in ckpttool.ls(run).checkpoints] == [False, True]
