"""Save the finished rows of `predict` to a separate file until the table is complete."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bubblenet.ensembles.predictions import Predictions
from bubblenet.errors import InputError, RunError
from bubblenet.files import translate_write_errors
from bubblenet.ownership import remove_output
from bubblenet.report.formatting import format_count

MAX_SAVING_TIME_FRACTION = 0.02


def get_partial_path(table_path: Path) -> Path:
    return table_path.with_name(f"{table_path.stem}.partial{table_path.suffix}")


@contextmanager
def save_partial_predictions(
    path: Path, print_message: Callable[[str], None]
) -> Iterator[Callable[[Predictions], None]]:
    """Yield a callback that takes all rows finished so far. Remove `path` if the block succeeds.

    The rows are saved periodically, in case the process is killed, and on any exception.
    """
    latest_predictions: Predictions | None = None
    next_save_time = 0.0

    def record_predictions(predictions: Predictions) -> None:
        nonlocal latest_predictions, next_save_time
        latest_predictions = predictions
        start_time = time.monotonic()
        if start_time >= next_save_time:
            with translate_write_errors(path):
                predictions.to_csv(path)
            next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVING_TIME_FRACTION

    try:
        yield record_predictions
    except BaseException:
        if latest_predictions is not None:
            # An error in saving must not replace the original exception.
            with suppress(OSError, InputError, RunError):
                latest_predictions.to_csv(path)
                row_count = len(latest_predictions.sources)
                print_message(f"Saved {format_count(row_count, 'finished row')} to {path}")
        raise
    remove_output(path)
