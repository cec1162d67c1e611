"""DICOM reader. Images are rendered as in a viewer, and each frame of a file is a slice."""

import hashlib
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.filereader import read_partial
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.tag import Tag

from bubblenet.data.formats import dicom_codecs, dicom_kinds
from bubblenet.data.formats.dicom_greyscale import convert_greyscale, expand_stored_bits
from bubblenet.data.formats.dicom_jpeg import decode_mislabelled_frames
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import (
    DECOMPRESSED_LIMIT_MESSAGE,
    LABEL_MAP,
    MAX_BYTES,
    SCREEN_SAVE,
    ImageHeader,
    NotAnImageError,
    Scan,
    UnreadableImageError,
    check_image_size,
    create_scans,
    read_file_bytes,
)
from bubblenet.data.imaging.intensities import convert_to_uint8
from bubblenet.data.manifest import MISSING_VALUE_MARKERS

SIZE_FIELDS = ("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated")
PATIENT_FIELDS = ("PatientID", "PatientName", "StudyInstanceUID")
NON_SCAN_CLASSES = (uid.SegmentationStorage, uid.RTDoseStorage)  # They do have pixel data.
INFLATE_CHUNK_BYTES = 2**14
_HEADER_TAGS: list[Any] = [
    Tag(keyword) for keyword in (*dicom_kinds.KIND_FIELDS, *SIZE_FIELDS, *PATIENT_FIELDS)
]
_LAST_HEADER_TAG = int(max(_HEADER_TAGS))
_PLACEHOLDER_PATTERN = re.compile(r"0?|anon|anonym[a-z]*|removed|redacted|deidentified|x+")

dicom_codecs.register_plugin()


def read_header(path: Path, decoding: Decoding) -> ImageHeader:
    """Read the frame count and the patient digests. Raise NotAnImageError for a non-scan."""
    _check_inflated_size(path)
    with path.open("rb") as file:
        dataset = read_partial(
            file,
            lambda tag, *_: int(tag) > _LAST_HEADER_TAG,
            force=True,
            specific_tags=_HEADER_TAGS,
        )
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    height, width, frame_count, sample_count, bit_count = (
        int(dataset.get(keyword) or 0) for keyword in SIZE_FIELDS
    )
    frame_count = frame_count or 1
    is_non_image_class = sop_class and not height and "Image" not in sop_class.name
    if sop_class in NON_SCAN_CLASSES or is_non_image_class:
        raise NotAnImageError("a DICOM object that is not a scan")
    if decoding.version > 1 and (reason := dicom_kinds.get_non_scan_reason(dataset)):
        raise NotAnImageError(reason)
    check_image_size(height, width, frame_count, sample_count * max(bit_count // 8, 1))
    id_digest, name_digest, study_digest = (
        _hash_attribute(dataset, keyword) for keyword in PATIENT_FIELDS
    )
    return ImageHeader(
        frame_count, private_id=id_digest, private_name=name_digest, study=study_digest
    )


def read_scans(path: Path, decoding: Decoding) -> list[Scan]:
    """Decode each frame to 8-bit pixels."""
    frame_count = read_header(path, decoding).slice_count
    dataset = dcmread(path, force=True)
    frames = _decode_frames(dataset, frame_count, decoding)
    reason = dicom_kinds.get_non_scan_reason(dataset) if decoding.version == 1 else ""
    is_greyscale = False
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(frames, dataset)[..., :3]
        pixels = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    elif dataset.SamplesPerPixel == 1:
        is_greyscale = True
        pixels = convert_greyscale(frames, dataset, decoding)
    elif frames.dtype == np.uint8:
        pixels = expand_stored_bits(frames, dataset, decoding)
    else:
        pixels = convert_to_uint8(frames, decoding)
    if not reason and frames.ndim == 3 and dicom_kinds.is_label_map(frames):
        reason = LABEL_MAP
    may_have_annotation = reason == SCREEN_SAVE or dicom_kinds.may_have_annotation(dataset)
    return [
        replace(scan, may_have_annotation=may_have_annotation, non_scan_reason=reason)
        for scan in create_scans(pixels, "DICOM", is_greyscale)
    ]


def _hash_attribute(dataset: Dataset, keyword: str) -> str:
    """Return the value's digest, or "" for a missing value or an anonymiser's placeholder."""
    text = str(dataset.get(keyword) or "").strip().casefold()
    if text in MISSING_VALUE_MARKERS or _PLACEHOLDER_PATTERN.fullmatch(re.sub(r"[\W_]", "", text)):
        return ""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


def _check_inflated_size(path: Path) -> None:
    """Reject a deflated file that exceeds `MAX_BYTES`: pydicom inflates it without a limit."""
    prefix = read_file_bytes(path, 4096)
    if uid.DeflatedExplicitVRLittleEndian.encode() not in prefix:
        return
    # The file meta group starts with a 12-byte element that gives the length of the remainder.
    meta_offset = 132 if prefix[128:132] == b"DICM" else 0
    meta_length = int.from_bytes(prefix[meta_offset + 8 : meta_offset + 12], "little")
    compressed = read_file_bytes(path)[meta_offset + 12 + meta_length :]
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    byte_count = 0
    for offset in range(0, len(compressed), INFLATE_CHUNK_BYTES):
        chunk = compressed[offset : offset + INFLATE_CHUNK_BYTES]
        byte_count += len(decompressor.decompress(chunk))
        if byte_count > MAX_BYTES:
            raise UnreadableImageError(DECOMPRESSED_LIMIT_MESSAGE)


def _decode_frames(dataset: Dataset, frame_count: int, decoding: Decoding) -> NDArray:
    if "TransferSyntaxUID" not in dataset.file_meta:  # A legacy file without a preamble.
        is_implicit_vr, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        )
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        get_decoder(syntax)
    except NotImplementedError:
        name = syntax.name if syntax.keyword else "an unknown transfer syntax"
        raise UnreadableImageError(f"compressed with {name}; export it uncompressed") from None
    if decoding.version > 1:
        colour_frames = decode_mislabelled_frames(dataset, frame_count)
        if colour_frames is not None:
            return colour_frames
    plugin = dicom_codecs.PLUGIN_NAME if dicom_codecs.is_available(syntax) else ""
    frames = pixel_array(dataset, decoding_plugin=plugin, allow_excess_frames=False)
    return frames if frame_count > 1 else frames[None]
