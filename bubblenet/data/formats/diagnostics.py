"""Suppress the warnings and log records of the decoding libraries while a file is read.

Each unreadable file is reported once, by name, and pydicom's messages may quote a patient's name.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2

LOGGER_NAMES = ("imagecodecs", "pydicom", "tifffile")
# A library may attribute its warning to the reader module that called it.
WARNING_MODULES = r"(PIL|pydicom)\.|bubblenet\.data\.formats\.dicom"

_lock = threading.Lock()
_restore_stack = ExitStack()
_reader_count = 0


@contextmanager
def suppress_decoder_messages() -> Iterator[None]:
    """Suppress the messages in this block, and restore the user's settings afterwards.

    The settings are global, so the first thread to enter changes them and the last restores them.
    """
    global _reader_count
    with _lock:
        if _reader_count == 0:
            _disable_messages(_restore_stack)
        _reader_count += 1
    try:
        yield
    finally:
        with _lock:
            _reader_count -= 1
            if _reader_count == 0:
                _restore_stack.close()


def _disable_messages(stack: ExitStack) -> None:
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module=WARNING_MODULES)
    for logger in map(logging.getLogger, LOGGER_NAMES):
        stack.callback(setattr, logger, "disabled", logger.disabled)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.disabled = True
        logger.propagate = False  # For the records of its child loggers.
    stack.callback(cv2.utils.logging.setLogLevel, cv2.utils.logging.getLogLevel())
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
