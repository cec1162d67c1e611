"""The client side of `submit`, with a fake job client. tests/nodes submits to a real cluster."""

import json
import sys
from types import SimpleNamespace

import pytest

from bubblenet.commands import submit
from bubblenet.config.resolved import load_config

USER_MODULES = {
    "submitted_base.py": "from bubblenet.search.swarms.gwo import GWO\n",
    "submitted_searcher.py": "from submitted_base import GWO\nclass CustomSwarm(GWO): pass\n",
}


class FakeJobClient:
    """Records the submitted files, and reports that the job rejected its input."""

    def __init__(self):
        self.submitted_files = {}

    def get_running_job(self):
        return None

    def submit_job(self, command, directory, metadata):
        self.submitted_files = {path.name: path.read_text() for path in directory.iterdir()}
        return "job-id"

    def stream_logs(self, submission_id, on_output):
        return SimpleNamespace(status="FAILED", driver_exit_code=2)


@pytest.fixture
def job_client(monkeypatch):
    client = FakeJobClient()
    monkeypatch.setattr(submit, "JobClient", lambda address, prefix: client)
    return client


@pytest.fixture
def user_modules(tmp_path, monkeypatch):
    for file_name, source in USER_MODULES.items():
        (tmp_path / file_name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield USER_MODULES
    for file_name in USER_MODULES:
        sys.modules.pop(file_name.removesuffix(".py"), None)


@pytest.mark.parametrize(
    ("recipe", "key", "searcher"),
    [
        ("demo", "search.searcher", "submitted_searcher:CustomSwarm"),
        ("demo", "search.searcher", "submitted_searcher:CustomSwarm+gp"),
        ("wbm-dlnets", "features.optimizers", "submitted_searcher:CustomSwarm"),
    ],
)
def test_submit_job_uploads_custom_searcher_and_its_imports(
    job_client, user_modules, tmp_path, recipe, key, searcher
):
    resolved = load_config(recipe, {key: searcher})
    exit_status = submit.submit_job(resolved, str(tmp_path / "run"), "", tmp_path / "results")
    request = json.loads(job_client.submitted_files.pop(submit.REQUEST_FILE_NAME))
    assert exit_status == 2
    assert request["settings"][key] == searcher
    assert job_client.submitted_files == user_modules
