"""`validate` as JUnit XML: a suite for each checkpoint, and a case for each check."""

from __future__ import annotations

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ckpttool.model.errors import CheckpointError
from ckpttool.model.phrases import printable
from ckpttool.ops.validate.results import Validation
from ckpttool.render.validate import field_cells

_NAME = "ckpttool validate"


def junit_report(result: Validation) -> bytes:
    root = Element("testsuites")
    for path, checks in result.by_path().items():
        suite, seen = SubElement(root, "testsuite", name=_text(path)), Counter[str]()
        for check in checks:
            seen[check.check] += 1  # GitLab shows only the first of several cases that have one name.
            name = check.check if seen[check.check] == 1 else f"{check.check} ({seen[check.check]})"
            case = SubElement(suite, "testcase", classname=_text(path), name=_text(name))
            if check.status == "fail":
                body = SubElement(case, "failure", message=_text(check.message), type=_text(check.cause))
            else:
                if check.status == "skipped":
                    SubElement(case, "skipped", message=_text(check.message))
                body = SubElement(case, "system-out")
            fields = ("{}: saved {}, given {}: {}".format(*field_cells(field)) for field in check.fields)
            body.text = "\n".join(map(_text, (check.message, *check.details, *fields)))
    return _finished(root)


def junit_error(error: CheckpointError) -> bytes:
    """The report for a job that could not be done, to take the place of an earlier one that passed."""
    root = Element("testsuites")
    case = SubElement(SubElement(root, "testsuite", name=_NAME), "testcase", classname=_NAME, name="validate")
    SubElement(case, "error", message=_text(error), type=error.cause).text = _text(error)
    return _finished(root)


def _text(value: object) -> str:
    return printable(str(value))


def _finished(root: Element) -> bytes:
    root.set("name", _NAME)
    for group in (root, *root):
        for attribute, tag in ("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped",) * 2:
            group.set(attribute, str(len(group.findall(f".//{tag}"))))
    indent(root)
    report: bytes = tostring(root, "utf-8", xml_declaration=True)
    return report + b"\n"
