"""The flags that a message suggests must work."""

import shlex

import pytest
import torch


@pytest.mark.parametrize("prefixes", [("model.", ""), ("module.", ""), ("net.", "model."), ("model._orig_mod.", "")])
def test_the_remedy_for_names_that_differ_makes_them_agree(cli, tmp_path, prefixes):
    files = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for file, prefix in zip(files, prefixes, strict=True):
        torch.save({f"{prefix}{name}.weight": torch.ones(2, 2) for name in ("fc", "head")}, file)
    command = ("average", *files, "-o", tmp_path / "out.pt")
    message = cli(*command, "--json").json["error"]["message"]
    assert cli(*command, *shlex.split(message.split("`")[1])).code == 0
