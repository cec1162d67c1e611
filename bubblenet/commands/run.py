"""The `run` command for one split."""

import time
from pathlib import Path

from bubblenet.cluster.fork_server import start_fork_server_if_needed
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.data.splits.assignment import validate_split
from bubblenet.experiment.task import get_task
from bubblenet.storage.directories import JOURNAL_FILE_NAME, Result


def run_once(
    resolved: ResolvedConfig, out: str | Path, quiet: bool, start_time: float | None = None
) -> Result:
    """Validate the input, and then run or resume the experiment in `out`.

    The time limit counts from `start_time`, a `time.time()` that defaults to now.
    """
    start_time = start_time or time.time()
    config = resolved.config
    task = get_task(config)
    task.check_search(config)
    manifest = task.read_data(config)
    if not Path(out, JOURNAL_FILE_NAME).exists():  # A resumed run may keep its stored split.
        validate_split(manifest.samples, config.split)
    with start_fork_server_if_needed(config) as fork_server:
        # These imports overlap with those of the fork server.
        from bubblenet.experiment.runner import run_experiment
        from bubblenet.train.random_state import preserve_random_state

        with preserve_random_state():
            return run_experiment(resolved, manifest, out, start_time, quiet, fork_server)
