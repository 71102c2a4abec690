"""Runs and look-alikes under random names: no plan takes a training's newest sound save, or what is no save."""

import random
import string

import pytest
import torch
from support import cut_in_half
from support.trainings import RUINS, Walk, write

import ckpttool
from ckpttool import Policy

COUNTING = ["epoch", "step", "iter", "ep", "checkpoint", "ckpt", "snapshot", "model", ""]


class Folder:
    def __init__(self, path, rng):
        self.path, self.rng = path, rng
        self.saves = {}  # Each save's file, to its training and whether it is sound. Oldest first.
        self.others = set()
        word, join = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 8))), rng.choice("-_")
        parts = [rng.choice([word, ""]), rng.choice(COUNTING) + rng.choice([join, ""]) + rng.choice(["{}", "{:04}"])]
        self.template = join.join(filter(None, parts)) + rng.choice([".pt", ".pth", ".ckpt", "/model.pt"])
        self.bare = rng.random() < 0.4

    def walk(self, *arguments, **options):
        return Walk(*arguments, seed=self.rng.getrandbits(32), **options)

    def save(self, walk, number, spoil=None, **facts):
        file = walk.save(self.path / self.template.format(number), bare=self.bare, spoil=spoil, **facts)
        self.saves.pop(file, None)
        self.saves[file] = walk, spoil is None
        return file

    def train(self, numbers, walk=None):
        walk, axis = walk or self.walk(), "step" if "step" in self.template or "iter" in self.template else "epoch"
        ruins = [spoil for said, spoil in RUINS.items() if not (self.bare and "exp_avg" in said)]
        spoil = self.rng.choice([None, None, *ruins])
        for number in numbers:
            is_late = number > numbers[0] and number >= numbers[-1] - self.rng.randint(0, 1)
            file = self.save(walk, number, spoil if is_late else None, val_loss=self.rng.random(), **{axis: number})
        if self.rng.random() < 0.15:
            cut_in_half(file)
            self.saves[file] = walk, False


def one_training(folder):
    folder.train(range(1, folder.rng.randint(4, 9)))


def restarted(folder):
    folder.train(range(1, 9))
    folder.train(range(1, folder.rng.randint(3, 6)), folder.walk(folder.rng.choice([16, 24])))


def two_jobs(folder):
    folder.train(range(7, 36, 7))
    folder.train(range(3, 16, 3))


def family(folder):
    base, rng = folder.rng.choice([None, folder.walk()]), folder.rng
    for k in range(rng.randint(3, 6)):
        folder.save(folder.walk(base=base), k, epoch=rng.randint(10, 40))


def architectures(folder):
    for size in (18, 34, 50):
        folder.save(folder.walk(size), size, epoch=size)


def data(folder):
    walk = folder.walk()
    for k in range(4):
        folder.others.add(
            write(
                folder.path / folder.template.format(k).replace("/model", "/frames"),
                {"frames": walk.advance()["a.weight"]},
            )
        )


def work_beside_and_inside(folder):
    one_training(folder)
    for name in folder.rng.sample(["merged/model.pt", "logits_step2.pt", "notes.txt", "results/2.pt"], 2):
        place = folder.rng.choice(list(folder.saves)).parent
        folder.others.add(write(place / name, {"x": torch.ones(2, 2)}))


@pytest.mark.parametrize(
    "make", [one_training, restarted, two_jobs, family, architectures, data, work_beside_and_inside]
)
def test_no_plan_loses_a_model(tmp_path, make):
    deleted = 0
    for seed in range(25):
        rng = random.Random(f"{make.__name__} {seed}")
        folder = Folder(tmp_path / str(seed) / "out", rng)
        make(folder)
        policy = rng.choice([Policy(keep=1), Policy(keep=2, delete_broken=True, grace=0), Policy(keep_every=4)])
        gone = {file for each in ckpttool.prune(folder.path, policy, recursive=True).delete for file in each.files}
        newest_sound = {walk: file for file, (walk, is_sound) in folder.saves.items() if is_sound}
        assert gone <= folder.saves.keys() - newest_sound.values() - folder.others, (seed, folder.template)
        deleted += len(gone)
    assert bool(deleted) == (make not in (family, architectures, data))
