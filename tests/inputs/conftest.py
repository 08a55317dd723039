import sys

import pytest

from onward._data.inputs.sources import count_rows, read_files


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(tmp_path):
    def save(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    """Save a file and read its rows. Every use also checks that counting agrees with reading."""

    def read(name, content):
        files = [save(name, content)]
        rows = list(read_files(files))
        assert count_rows(files) == len(rows)
        return rows

    return read


@pytest.fixture
def small_row_limit(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("onward._data.inputs") and hasattr(module, "MAX_ROW_CHARS"):
            monkeypatch.setattr(module, "MAX_ROW_CHARS", 100_000)
