import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_csv

from bubblenet.files import replace_atomically, unescape_cell, write_table


def test_replace_atomically_keeps_old_file_after_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(OSError, match="full"),
        replace_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.write_text("new")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@given(st.text("=+-@'1a.", min_size=1, max_size=5))
def test_write_table_escapes_formulas_reversibly(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    write_table(path, ["cell"], [[text]])
    cell = read_csv(path)[0]["cell"]
    assert cell[0] not in "=+-@" or float(cell) == float(text)
    assert unescape_cell(cell) == text
