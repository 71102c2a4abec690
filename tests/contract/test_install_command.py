"""The remedy for a missing package fits the way that ckpttool was installed. test_installed.py runs the real tools."""

import sys
from types import SimpleNamespace

import pytest

from ckpttool.model.installing import install_command


@pytest.mark.parametrize(
    ("marker", "has_pip", "expected"),
    [
        ("pipx_metadata.json", True, "`pipx inject ckpttool jinja2 matplotlib`"),
        ("uv-receipt.toml", False, "`uv pip install --python '/my tools/python' jinja2 matplotlib`"),
        ("pyvenv.cfg", True, "`'/my tools/python' -m pip install jinja2 matplotlib`"),
    ],
)
def test_the_command_installs_into_this_environment(tmp_path, monkeypatch, marker, has_pip, expected):
    (tmp_path / "ckpttool").mkdir()
    (tmp_path / "ckpttool" / marker).touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "ckpttool"))
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr("ckpttool.model.installing.PathFinder", SimpleNamespace(find_spec=lambda name: has_pip))
    assert install_command("jinja2", "matplotlib") == expected
