"""Runs the recipes that take other frameworks' weights into PyTorch, as their pages in docs/formats/ print them."""

import json
import re
import shlex

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, ROOT
from torch import nn


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    def run(page, source, model, **replacements):
        section = (ROOT / f"docs/formats/{page}.md").read_text(encoding="utf-8").split("\n## Into PyTorch\n")[1]
        command, code = (re.search(f"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("bash", "py"))
        _, verb, _, *rest = shlex.split(command.replace("\\\n", ""))
        monkeypatch.chdir(tmp_path)
        outcome = cli(verb, source, *(replacements.get(word, word) for word in rest))
        assert outcome.code == 0, outcome.err
        exec(code, {"model": model})
        return model.eval()

    return run


def trained(model, family):
    model.load_state_dict(load_file(FIXTURES / family / "pytorch.safetensors"))
    return model.eval()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.bn, self.fc = nn.LSTM(3, 2, num_layers=2, batch_first=True), nn.BatchNorm1d(2), nn.Linear(2, 3)

    def forward(self, x):
        return self.fc(self.bn(self.lstm(x)[0][:, -1]))


def test_luz(follow):
    model, x = follow("luz", FIXTURES / "luz/fitted-v2.rds", Recurrent()), torch.linspace(-2, 2, 24).reshape(2, 4, 3)
    assert torch.equal(model(x), trained(Recurrent(), "luz")(x))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv, self.norm = nn.Embedding(5, 4), nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3)
        self.fc = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 2, bias=False)])

    def forward(self, tokens):
        features = self.norm(self.conv(self.embedding(tokens).transpose(1, 2))).mean(2)
        return self.fc[1](self.fc[0](features).relu())


def test_burn(follow):
    model, x = follow("burn", f"{FIXTURES / 'burn/run'}@best", Tokens()), torch.arange(24).reshape(4, 6) ** 2 % 5
    torch.testing.assert_close(model(x), trained(Tokens(), "burn")(x), atol=2e-3, rtol=0)  # It is at half precision.


class Mnist(nn.Module):
    """The model of Burn's mnist-inference-web example."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (
            nn.ModuleDict({"conv": nn.Conv2d(channels, 64, 3), "norm": nn.BatchNorm2d(64)}) for channels in (1, 64)
        )
        self.fc1, self.fc2, self.fc3 = nn.Linear(1600, 128), nn.Linear(128, 128), nn.Linear(128, 10)

    def forward(self, x):
        for block in (self.conv1, self.conv2):
            x = nn.functional.max_pool2d(block.norm(block.conv(x)).relu(), 2)
        return self.fc3(nn.functional.gelu(self.fc2(nn.functional.gelu(self.fc1(x.flatten(1))))))


def drawn(*strokes):
    image = torch.zeros(1, 28, 28)
    for top, left, bottom, right in strokes:
        image[0, top:bottom, left:right] = 1
    return (image - 0.1307) / 0.3081


def test_weights_that_burn_trained_read_digits(follow, corpus):
    model = follow("burn", corpus / "burn/burnpack_v0_22/data/model.bpk", Mnist(), **{"fc.*.weight": "fc?.weight"})
    top, middle, bottom, right = (5, 8, 8, 20), (12, 8, 15, 20), (20, 8, 23, 20), (5, 17, 23, 20)
    digits = {
        0: drawn(top, bottom, right, (5, 8, 23, 11)),
        1: drawn((4, 13, 24, 16)),
        3: drawn(top, middle, bottom, right),
        4: drawn((5, 8, 15, 11), middle, right),
        7: drawn(top, right),
    }
    assert model(torch.stack(list(digits.values()))).argmax(1).tolist() == list(digits)


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1, self.fc1, self.fc2 = (
            nn.Conv2d(1, 2, 3),
            nn.BatchNorm2d(2),
            nn.Linear(8, 8),
            nn.Linear(8, 3),
        )

    def forward(self, x):
        return self.fc2(self.fc1(self.bn1(self.conv1(x)).relu().flatten(1)).tanh())


def test_nnabla(follow):
    computed = json.loads((FIXTURES / "recipes/computed.json").read_text())
    model = follow("nnabla", FIXTURES / "recipes/params.h5", Images())
    torch.testing.assert_close(model(torch.tensor(computed["input"])), torch.tensor(computed["output"]))
