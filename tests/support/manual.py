"""Reading the examples out of the manual, so that tests run them as they are printed."""

import re
import shlex


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def command_lines(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]
