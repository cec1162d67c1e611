"""Temporary changes to Ray's loggers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_widget_messages() -> Iterator[None]:
    """Hide the request to install ipywidgets that Ray's modules log on import in a notebook."""
    logger = logging.getLogger("ray.widgets.util")
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
