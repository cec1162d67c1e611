import pytest

import bubblenet


@pytest.fixture
def comparison_runner(tmp_path, monkeypatch):
    """A function that runs a small comparison in this process, and skips the slow report."""
    monkeypatch.setattr("bubblenet.report.comparison.outputs.write_outputs", lambda *args: None)
    defaults = {
        "out": tmp_path / "out",
        "searchers": ["random", "woa"],
        "seeds": 2,
        "trials": 6,
        "ray": False,
        "quiet": True,
    }

    def run_comparison(*config, **options):
        return bubblenet.compare(*config, **(defaults | options))

    return run_comparison
