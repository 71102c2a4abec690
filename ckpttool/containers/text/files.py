"""Text files that go with checkpoints, read as people really save them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ckpttool.containers.detect import HEAD_BYTES, stand_in
from ckpttool.model.errors import DamagedError, UnreadableError, corrupt, truncated
from ckpttool.model.limits import MAX_HEADER_BYTES, MAX_NESTING, over_limit
from ckpttool.storage.files import open_file

# A string is matched first, and kept, so that nothing inside one is taken for a comment. One left open runs to the
# end of its line, and an open comment to the end of the text, so that no text is searched twice.
_STRING = r'(?P<string>"(?:[^"\\\n]|\\.)*"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_MAY_BE_EDITED = re.compile(r"/[/*]|#|,\s*[]}]")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])")


def malformed(path: Path, detail: str, remedy: str) -> UnreadableError:
    return UnreadableError(path, "malformed_text", detail, remedy)


def decode_text(path: Path, data: bytes) -> str:
    # Importing ftfy would double the time of `inspect`, and nearly every config is ASCII.
    text = data.decode() if data.isascii() else _guessed(path, data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _guessed(path: Path, data: bytes) -> str:
    from ftfy import guess_bytes

    try:
        return guess_bytes(data)[0].removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise malformed(path, f"it is not whole text ({error.reason})", "Save it again as UTF-8") from error


def read_text(path: Path) -> str:
    file = open_file(path)
    if file.size > MAX_HEADER_BYTES:
        raise over_limit(path, f"a text file of {file.size:,} bytes", MAX_HEADER_BYTES)
    data = file.read()
    if (error := stand_in(file, data[:HEAD_BYTES])) is not None:
        raise error
    return decode_text(path, data)


def strict_json(text: str) -> str:
    """JSON that a person edited, without its comments and trailing commas. Its lines keep their numbers."""
    if not _MAY_BE_EDITED.search(text):  # A long log is not worth a call for each of its strings.
        return text
    text = _COMMENT.sub(lambda match: match["string"] or "\n" * match[0].count("\n") or " ", text)
    return _LAST_COMMA.sub(lambda match: match["string"] or "", text)


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise truncated(path, "the JSON stops unfinished") from error
        detail = f"line {error.lineno}, column {error.colno} is not JSON ({error.msg})"
        raise DamagedError(path, "corrupt", detail, "Fix it there, or restore it from another copy") from error
    except RecursionError as error:
        raise over_limit(path, "the nesting of the JSON", MAX_NESTING) from error
    except ValueError as error:
        raise corrupt(path, f"it is not JSON that can be read ({error})") from error


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(path, read_text(path))
    if not isinstance(value, dict):
        raise corrupt(path, "its JSON is not an object")
    return value
