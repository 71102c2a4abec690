"""Regular expressions that are compiled on first use.

Every command imports every adapter, and compiling all their patterns would be a fifth of the time of `inspect`.
"""

from __future__ import annotations

import re
from typing import Any, cast


class _Deferred:
    def __init__(self, pattern: str, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = self.__dict__[name] = getattr(re.compile(*self._arguments), name)
        return value


def regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Use its methods: the functions of `re` do not take it."""
    return cast("re.Pattern[str]", _Deferred(pattern, flags))
