"""Saves whose weights move as a training's do: a random walk from a random start, or from a base model."""

import itertools

import torch

import ckpttool
from support.run_folders import DAY, aged

_SEEDS = itertools.count()


class Walk:
    def __init__(self, width=16, base=None, seed=None, **settings):
        self.generator = torch.Generator().manual_seed(next(_SEEDS) if seed is None else seed)
        shapes = {"a.weight": (width, width), "a.bias": (width,), "b.weight": (width, width)}
        self.weights = dict(base.weights) if base else {name: self.noise(shape) for name, shape in shapes.items()}
        self.settings = settings

    def noise(self, shape):
        return torch.randn(shape, generator=self.generator)

    def advance(self):
        self.weights = {name: each + 0.05 * self.noise(each.shape) for name, each in self.weights.items()}
        return dict(self.weights)

    def optimizer(self):
        state = {index: {"exp_avg": self.noise(each.shape)} for index, each in enumerate(self.weights.values())}
        return {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}

    def save(self, path, *, bare=False, spoil=None, age=DAY, **facts):
        """`spoil` may change the tree before it is written."""
        weights = self.advance()
        tree = {"model": weights, "optimizer": self.optimizer(), "args": self.settings, **facts}
        if spoil:
            spoil(tree)
        return write(path, tree["model"] if bare else tree, age)


def write(path, tree, age=DAY):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(tree, path)
    return aged(path, age)


def series(folder, name, numbers, walk=None, counter="epoch", **options):
    walk = walk or Walk()
    for number in numbers:
        walk.save(folder / name.format(number), **{counter: number} if counter else {}, **options)
    return walk


def going(folder, policy=None, **options):
    """The names of the saves that a prune would delete, and of their companions."""
    saves = [each.entry for each in ckpttool.prune(folder, policy or ckpttool.Policy(keep=1), **options).delete]
    return sorted(name for save in saves for name in (save.name, *(each.path.name for each in save.companions)))


def _set(name, value):
    return lambda tree: tree["model"].update({name: torch.full_like(tree["model"][name], value)})


# The ways in which a save that opens can be ruined, with what is then said of it.
RUINS = {
    "NaN in b.weight": _set("b.weight", float("nan")),
    "Inf in a.bias": _set("a.bias", float("inf")),
    "only zeros in a.weight": _set("a.weight", -0.0),
    "NaN in exp_avg of b.weight": lambda tree: tree["optimizer"]["state"][2]["exp_avg"].fill_(float("nan")),
    "no b.weight": lambda tree: tree["model"].pop("b.weight"),
}
