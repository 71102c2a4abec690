"""Whatever the width, nothing is lost or cut, and only a name longer than the screen crosses its edge."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpttool.render import units
from ckpttool.render.screen import Screen, Table, width_of

PARTS = st.sampled_from(["model", "layers", "{0..31}", "7", "self_attn", "q_proj", "weight", "重み", "a" * 30])
NAMES = st.lists(st.lists(PARTS, min_size=1, max_size=8).map(".".join), min_size=1, max_size=12)
WORDS = st.lists(st.sampled_from(["the", "newest", "--delete-broken", "x" * 45]), max_size=12).map(" ".join)
WIDTHS = st.integers(30, 120)


def drawn(width, draw):
    screen = Screen(io.TextIOWrapper(io.BytesIO(), "utf-8"))
    screen.width = width
    draw(screen)
    screen.stream.seek(0)
    lines = screen.stream.read().splitlines()
    assert all(width_of(line) <= width or any(width_of(word) > width for word in line.split()) for line in lines), lines
    return lines


@settings(max_examples=400)
@given(NAMES, WORDS, WIDTHS, st.sampled_from(["", "."]))
def test_every_name_and_number_of_a_table_can_be_read_back(names, remark, width, split):
    rows = [[name, f"#{index}", "#float32", remark] for index, name in enumerate(names)]
    table = Table(None, rows, right=[1], split=split, remark=True, spare=[2])
    lines = drawn(width, lambda screen: screen.table(table))
    found, heading = [], ""
    for line in lines:
        word = line.split()[0]
        if word.endswith("."):
            heading = word
        elif not word.startswith("#") and word not in remark.split():
            found.append(heading + word if line.startswith(" ") else word)
    words = [word for line in lines for word in line.split()]
    assert found == names
    assert [word for word in words if word[1:].isdecimal() and word[0] == "#"] == [row[1] for row in rows]
    assert [word for word in words if word in remark.split()] == remark.split() * len(names)


@given(WORDS, WIDTHS)
def test_text_wraps_only_between_words(text, width):
    lines = drawn(width, lambda screen: screen.labelled("note:", text))
    assert " ".join(lines).split() == ["note:", *text.split()]


def test_a_narrow_table_shares_a_heading_before_it_leaves_out_a_column():
    rows = [[f"language_model.layers.{{0..31}}.mlp.{part}.weight", "float32", "4K"] for part in ("up", "down")]
    table = Table(["tensor", "dtype", "size"], rows, right=[2], split=".", spare=[1])
    assert drawn(40, lambda screen: screen.table(table)) == [
        "tensor             dtype    size",
        "language_model.layers.{0..31}.",
        "  mlp.up.weight    float32    4K",
        "  mlp.down.weight  float32    4K",
    ]


@pytest.mark.parametrize("shared", [0, 10, 24, 25, 29, 32, 500])
@pytest.mark.parametrize("ends", [("a", "b"), ("a" * 99, "b" * 99), ("", "b" * 99), ("", "b")])
def test_abridged_values_still_differ(shared, ends):
    a, b = units.abridged(*("x" * shared + end for end in ends), 32)
    assert a != b and max(len(a), len(b)) <= 32
