"""Terminal output: messages, a live status line, and redirection of log records."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bubblenet.report.formatting import format_duration

REDIRECTED_LOGGERS = ("bubblenet", "ray", "ray.tune", "ray.train")


class Terminal:
    """Prints messages and a status line to standard output, unless `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        # Bind the stream now, because Ray replaces sys.stdout. Markup is disabled because messages
        # contain user-supplied text.
        self._console = Console(
            file=sys.stdout,
            quiet=quiet,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
            force_jupyter=False,
        )
        self._start_time = time.monotonic()
        self._status = "Starting"
        self._completed_fraction: float | None = None
        self._expected_end_time: float | None = None

    @contextmanager
    def show_live_status(self) -> Iterator[None]:
        """Show the status line below the printed messages, if the output is a TTY."""
        if not self._console.file.isatty():
            yield
            return
        with Live(
            get_renderable=self._render_status,
            console=self._console,
            refresh_per_second=2,
            transient=True,
        ):
            yield

    def print_message(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style)

    def print_warning(self, text: str) -> None:
        self.print_message(text, "yellow")

    def set_status(self, status: str, completed_fraction: float | None = None) -> None:
        """Set the status line. Without `completed_fraction`, the progress bar follows the ETA."""
        self._status = status
        self._completed_fraction = completed_fraction

    def set_prediction_progress(self, completed_count: int, total_count: int) -> None:
        self.set_status(f"Classifying {total_count:,} images", completed_count / total_count)

    def set_eta(self, remaining_seconds: float | None) -> None:
        """Set the estimated remaining time, or clear it with None."""
        if remaining_seconds is None:
            self._expected_end_time = None
        else:
            self._expected_end_time = time.monotonic() + remaining_seconds

    def format_time_left(self) -> str:
        """Return the estimated remaining time, or an empty string if there is no estimate."""
        if self._expected_end_time is None:
            return ""
        return f"{format_duration(max(self._expected_end_time - time.monotonic(), 0))} left"

    def _render_status(self) -> RenderableType:
        fraction = self._completed_fraction
        if fraction is None and self._expected_end_time is not None:
            expected_duration_s = max(self._expected_end_time - self._start_time, 1e-9)
            fraction = (time.monotonic() - self._start_time) / expected_duration_s
        bar = ProgressBar(total=None if fraction is None else 1, completed=fraction or 0, width=20)
        line = Table.grid(padding=(0, 2))
        line.add_row(bar, Text(self.format_time_left()), Text(self._status, no_wrap=True))
        return line


@contextmanager
def redirect_logs(path: Path) -> Iterator[None]:
    """Write Ray's log records and the tracebacks of failed stages to `path` only."""
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    loggers = [logging.getLogger(name) for name in REDIRECTED_LOGGERS]
    saved_states = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers = [handler]
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, saved_states, strict=True):
            logger.handlers = handlers
            logger.propagate = propagate
        handler.close()
