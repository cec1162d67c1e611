"""Write TensorBoard event files from the stage results in the journal."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from bubblenet.ownership import remove_empty_directories
from bubblenet.storage.events import StageFinished

_EVENT_FILE_PATTERN = re.compile(
    r"(leaky-split/)?(trial-\d+|search)/events\.out\.tfevents\.\d+\.bubblenet"
)


def remove_event_files(directory: Path) -> None:
    """Delete the files that `TensorBoardWriter` wrote in `directory`, and no others."""
    for path in list(directory.rglob("events.out.tfevents.*")):
        if _EVENT_FILE_PATTERN.fullmatch(path.relative_to(directory).as_posix()):
            path.unlink()
            remove_empty_directories(path.parent, directory)


class TensorBoardWriter:
    """Writes one TensorBoard run per trial, whose steps count images, and one for the search."""

    def __init__(self, directory: Path, is_leaky: bool) -> None:
        # A resumed run replays the whole journal, so existing files would duplicate its points.
        remove_event_files(directory)
        self._directory = directory / "leaky-split" if is_leaky else directory
        self._file_name = f"events.out.tfevents.{int(time.time())}.bubblenet"
        self._image_counts_by_trial: dict[int, int] = {}
        self._best_losses_by_tag: dict[str, float] = {}
        self._result_count = 0

    def add_result(self, result: StageFinished, params: dict[str, Any], wall_time: float) -> None:
        """Append the curves of a stage that finished at the Unix time `wall_time`."""
        self._result_count += 1
        if result.loss is not None:
            self._write_trial_curves(result, result.loss, params, wall_time)
            self._write_best_loss(result, result.loss, wall_time)

    def _write_trial_curves(
        self, result: StageFinished, loss: float, params: dict[str, Any], wall_time: float
    ) -> None:
        run_name = f"trial-{result.trial:04}"
        step_offset = self._image_counts_by_trial.get(result.trial, 0)
        last_step = max((step for curve in result.curves.values() for step, _ in curve), default=1)
        self._image_counts_by_trial[result.trial] = step_offset + last_step
        points = [
            *((tag, step, value) for tag, curve in result.curves.items() for step, value in curve),
            ("val/objective", last_step, loss),
            ("stage/size", last_step, result.size),
        ]
        duration_s = result.elapsed_seconds - result.start_seconds
        events = [
            Event(
                wall_time=wall_time - duration_s * (1 - step / last_step),
                step=step_offset + step,
                summary=_create_scalar_summary(tag, value),
            )
            for tag, step, value in sorted(points, key=lambda point: point[1])
        ]
        if result.stage == 0:
            hparams = {
                name: value if isinstance(value, int | float) else str(value)
                for name, value in params.items()
            }
            hparams_summary = hparams_pb(hparams, trial_id=run_name, start_time_secs=wall_time)
            events.insert(0, Event(wall_time=events[0].wall_time, summary=hparams_summary))
        self._append_events(run_name, events)

    def _write_best_loss(self, result: StageFinished, loss: float, wall_time: float) -> None:
        # Each stage has its own curve, because losses at different sizes are not comparable.
        tag = f"best_so_far/stage_{result.stage}_{result.size}px"
        best_loss = min(loss, self._best_losses_by_tag.get(tag, loss))
        self._best_losses_by_tag[tag] = best_loss
        summary = _create_scalar_summary(tag, best_loss)
        event = Event(wall_time=wall_time, step=self._result_count, summary=summary)
        self._append_events("search", [event])

    def _append_events(self, run_name: str, events: Iterable[Event]) -> None:
        path = self._directory / run_name / self._file_name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            events = [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]
        with path.open("ab") as file:
            record_writer = RecordWriter(file)
            for event in events:
                record_writer.write(event.SerializeToString())


def _create_scalar_summary(tag: str, value: float) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value)])
