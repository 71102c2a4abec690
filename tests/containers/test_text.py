import pytest

import ckpttool
from ckpttool.containers.text.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["step;\u20ac\n1;\xd7\n", '{"name": "Gr\xf6\xdfe \u201cx\u201d"}', "1\xa0000"])
def test_text_as_editors_save_it(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(tmp_path / "file") == text


def test_text_that_ends_in_half_a_character(tmp_path):
    (tmp_path / "file").write_bytes("step".encode("utf-16")[:-1])
    with pytest.raises(ckpttool.UnreadableError, match="not whole text"):
        read_text(tmp_path / "file")
