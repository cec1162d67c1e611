"""Fuzz test: a corrupt file must produce either a valid image or a one-line error.

For a longer run: `PYTHONPATH=tests python tests/data/test_fuzz.py ROUNDS SEED [FILE_NAME...]`.
"""

import faulthandler
import os
import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
from PIL import Image
from pydicom import uid
from scan_files import (
    RAMP,
    RAMP_12_BIT,
    encode_dicom,
    encode_image,
    encode_matlab,
    encode_nifti,
    encode_workbook,
    write_file,
)

from bubblenet.data.formats import read_header, read_scans
from bubblenet.data.imaging.images import UnreadableImageError
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.errors import InputError

READ_TIMEOUT_S = 120
# Extreme values for length and dimension fields.
BOUNDARY_VALUES = [
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0",
    b"\x60\xea",
    b"\xea\x60",
    b"\0",
]


def create_seed_corpus():
    """Return valid files of every supported format, indexed by file name."""
    colour = np.dstack([RAMP, RAMP[:, ::-1], RAMP // 2])
    multipage_options = {"save_all": True, "append_images": [Image.fromarray(RAMP)]}
    patient_tags = {"PatientID": "SECRET", "PatientName": "SECRET^A", "StudyInstanceUID": "1.2.5"}
    window_tags = {
        "WindowCenter": 900,
        "WindowWidth": 2000,
        "RescaleSlope": 2,
        "RescaleIntercept": -9,
    }
    table = [["path", "label", "patient", "slice"], ["v.nii", "a", 7, 1], ["v.nii", "b", "8", 2]]
    return {
        **{
            f"colour.{suffix}": encode_image(colour, suffix)
            for suffix in ("jpeg", "png", "bmp", "webp")
        },
        "grey.jpeg": encode_image(RAMP, "JPEG", progressive=True),
        "deep.png": encode_image(RAMP_12_BIT),
        "deep-colour.png": imagecodecs.png_encode(colour.astype(np.uint16) * 16),
        "float.tif": encode_image(RAMP.astype(np.float32), "TIFF"),
        "pages.tif": encode_image(RAMP, "TIFF", compression="tiff_lzw", **multipage_options),
        "plain.dcm": encode_dicom(**patient_tags, **window_tags),
        "bare.dcm": encode_dicom(
            syntax=uid.ImplicitVRLittleEndian, omit_file_meta=True, **patient_tags
        ),
        "frames.dcm": encode_dicom(np.stack([colour, colour]), **patient_tags),
        "deflated.dcm": encode_dicom(syntax=uid.DeflatedExplicitVRLittleEndian, **patient_tags),
        "jpeg.dcm": encode_dicom(syntax=uid.JPEGLosslessSV1, **patient_tags),
        "jpeg-ls.dcm": encode_dicom(syntax=uid.JPEGLSLossless, **patient_tags),
        "jpeg-2000.dcm": encode_dicom(syntax=uid.JPEG2000Lossless, **patient_tags),
        "packed.nii.gz": encode_nifti(),
        "one.nii": encode_nifti(np.ones((4, 5, 6), np.float32).cumsum(0), compress=False),
        "two.nii": encode_nifti(compress=False, image_class=nibabel.Nifti2Image),
        **{f"{version}.mat": encode_matlab(version) for version in ("6", "7", "7.3")},
        "table.csv": "\n".join(",".join(map(str, row)) for row in table).encode(),
        "table.xlsx": encode_workbook({"scans": table}),
    }


def corrupt_content(content, rng):
    """Truncate `content`, or overwrite a few bytes with a bias towards the header."""
    if rng.random() < 0.2:
        return content[: rng.randrange(len(content))]
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.randrange(min(len(content), rng.choice([64, 700, len(content)])))
        replacement = rng.choice([rng.randbytes(1), rng.choice(BOUNDARY_VALUES)])
        content[offset : offset + len(replacement)] = replacement
    return content


def assert_readable_or_rejected(path):
    if path.stem == "table":
        with suppress(InputError):
            assert read_manifest(path).samples
        return
    try:
        slice_count = read_header(path).slice_count
        scans = read_scans(path)
    except UnreadableImageError as error:
        assert "SECRET" not in str(error)
        assert "\n" not in str(error)
        return
    assert len(scans) == slice_count
    for scan in scans:
        assert scan.pixels.dtype == np.uint8
        assert scan.pixels.size
        assert scan.pixels.shape[2:] in ((), (3,))


def run_fuzzer(round_count, seed, selected_names):
    with tempfile.TemporaryDirectory() as directory:
        write_file(Path(directory, "v.nii"), encode_nifti())
        for name, content in create_seed_corpus().items():
            if selected_names and name not in selected_names:
                continue
            rng = random.Random(f"{seed} {name}")
            for _ in range(round_count):
                faulthandler.dump_traceback_later(READ_TIMEOUT_S, exit=True)
                path = write_file(Path(directory, name), corrupt_content(content, rng))
                assert_readable_or_rejected(path)
    print("passed")


def test_readers_handle_corrupt_files_without_crash_hang_or_stderr_output():
    # Use a subprocess, because pytest cannot intercept a C library's crash or stderr output.
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    if inherited_path := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + inherited_path
    process = subprocess.run(
        [sys.executable, __file__, "60", "0"], env=environment, capture_output=True, text=True
    )
    assert (process.stderr, process.stdout, process.returncode) == ("", "passed\n", 0)


if __name__ == "__main__":
    run_fuzzer(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
