"""Files of settings in JSON, YAML or TOML, read as people really type them."""

from __future__ import annotations

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ckpttool.containers.text.files import malformed, read_text, strict_json

_FENCE = re.compile(r"^```.*$", re.MULTILINE)
_INDENT_OF_TABS = re.compile(r"^\t+", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """Tags are dropped, so no class that one names is ever made."""


def _untagged(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value or tag


_Loader.add_multi_constructor("", _untagged)  # type: ignore[no-untyped-call, unused-ignore]
# YAML 1.1 takes 1e-3 for text, which no one who writes a learning rate means.
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))  # type: ignore[no-untyped-call, unused-ignore]


def read_mapping(path: Path) -> dict[Any, Any]:
    if path.suffix.lower() == ".toml":
        return _read_toml(path)
    try:
        value = _parse(_FENCE.sub("", read_text(path)))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        why = " ".join(str(error).split())[:200]
        if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark) is not None:
            why = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
        raise malformed(path, f"it is neither JSON nor YAML ({why})", "Fix the line that is named") from error
    if not isinstance(value, dict):
        raise malformed(path, "it holds no keys and values", "Give a JSON object or a YAML mapping")
    return value


def _read_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return dict(tomllib.loads(_FENCE.sub("", read_text(path))))
    except (ValueError, RecursionError) as error:
        raise malformed(path, f"it is not TOML ({error})", "Fix the line that is named") from error


def _parse(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(strict_json(text))
    # Where tabs and spaces are mixed, the depth of a line would be a guess, and YAML's refusal stands.
    if not re.search(r"^\t* +\S", text, re.MULTILINE):
        text = _INDENT_OF_TABS.sub(lambda tabs: "  " * len(tabs[0]), text)
    return yaml.load(text.replace(":\u00a0", ": "), _Loader)
