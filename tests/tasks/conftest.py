import pytest
from fixtures.stored_runs import extract_stored_runs
from volume_files import write_cases


@pytest.fixture
def stored_runs_directory(tmp_path):
    """A writable copy of the runs that version 1 stored."""
    extract_stored_runs(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def cases_directory(tmp_path_factory):
    """Ten synthetic BraTS cases, which tests must not modify."""
    return write_cases(tmp_path_factory.mktemp("cases"), 10)
