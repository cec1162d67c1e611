"""Reading a file suppresses the decoders' messages, and leaves the user's settings unchanged."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest
from scan_files import RAMP, encode_dicom, encode_image

from bubblenet.data.formats import read_scans
from bubblenet.data.formats.diagnostics import LOGGER_NAMES, suppress_decoder_messages
from bubblenet.data.imaging.images import UnreadableImageError


def capture_settings():
    loggers = [
        (logger.disabled, logger.propagate) for logger in map(logging.getLogger, LOGGER_NAMES)
    ]
    return list(warnings.filters), loggers, cv2.utils.logging.getLogLevel()


def test_concurrent_reads_restore_warning_filters_and_loggers(tmp_path):
    contents = {"a.dcm": encode_dicom(RAMP), "b.png": encode_image(RAMP, "PNG")}
    paths = [tmp_path / name for name in contents]
    for path in paths:
        path.write_bytes(contents[path.name])
        read_scans(path)  # Imports the library, which may add filters of its own.
    expected = capture_settings()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read_scans, paths * 50))
    assert capture_settings() == expected
    assert not any(is_disabled for is_disabled, _ in expected[1])


def test_failed_read_restores_warning_filters_and_loggers(tmp_path):
    path = tmp_path / "corrupt.tif"
    path.write_bytes(b"II*\0" + bytes(20))
    with pytest.raises(UnreadableImageError):
        read_scans(path)
    expected = capture_settings()
    with pytest.raises(UnreadableImageError):
        read_scans(path)
    assert capture_settings() == expected


def test_pydicom_messages_are_suppressed_only_inside_the_block(caplog):
    from pydicom.valuerep import validate_value

    def validate_invalid_uid():
        with warnings.catch_warnings(record=True) as records:
            validate_value("UI", "Doe^Jane", validation_mode=1)
        return records

    with suppress_decoder_messages():
        assert not validate_invalid_uid()
    assert "Doe" not in caplog.text
    assert "Doe" in str(validate_invalid_uid()[0].message)
    assert "Doe" in caplog.text
