"""Classify a DICOM image: its modality, whether it is a scan, and whether it has burnt-in text."""

import re

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid

from bubblenet.data.imaging.images import LABEL_MAP, LOCALISER, SCREEN_SAVE

KIND_FIELDS = ("SOPClassUID", "Modality", "ImageType", "SeriesDescription")
TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT", "NM")
UNSPECIFIED_MODALITIES = ("", "OT", "SC")
# Label Map and Height Map Segmentation Storage, which pydicom 3.0 has no names for.
LABEL_MAP_CLASSES = ("1.2.840.10008.5.1.4.1.1.66.7", "1.2.840.10008.5.1.4.1.1.66.8")
MAX_LABEL = 64
MIN_LABEL_MAP_SIDE = 16

_MODALITY_IN_CLASS_NAME = {"CT Image": "CT", "MR ": "MR", "Positron": "PT", "Ultrasound": "US"}
# These match text in which every run of digits and punctuation has become one space.
_LOCALISER = re.compile(r"locali[sz]er|scout|topogram|scanogram|surview|\bloc\b")
_SCREEN_SAVE = re.compile(
    r"screen ?(save|shot|capture)|dose ?(report|info|record|summary|sheet)|patient ?protocol"
    r"|\bct som prot\b|\bcsa report\b"
)
_LABEL_MAP = re.compile(r"segmentation|label ?map")


def get_modality(dataset: Dataset) -> str:
    """Return the Modality attribute or, if it is missing, the modality of the SOP class."""
    if modality := str(dataset.get("Modality") or "").strip().upper():
        return modality
    name = _get_sop_class(dataset).name
    return next((code for text, code in _MODALITY_IN_CLASS_NAME.items() if text in name), "")


def get_non_scan_reason(dataset: Dataset) -> str:
    """Return why the attributes in `KIND_FIELDS` rule out a diagnostic image, or "" otherwise."""
    modality = get_modality(dataset)
    image_type = _get_normalized_text(dataset, "ImageType")
    description = _get_normalized_text(dataset, "SeriesDescription")
    if modality == "SEG" or _get_sop_class(dataset) in LABEL_MAP_CLASSES:
        return LABEL_MAP
    # An original series may be named for its purpose, as in "T1 for segmentation".
    if _LABEL_MAP.search(f"{image_type}/{description}") and "original" not in image_type:
        return LABEL_MAP
    if modality in ("DOC", "SR", "RTDOSE") or _SCREEN_SAVE.search(f"{image_type}/{description}"):
        return SCREEN_SAVE
    # In radiography, a scout or a survey is a diagnostic image.
    if modality in TOMOGRAPHIC_MODALITIES + UNSPECIFIED_MODALITIES:
        is_mr_survey = modality == "MR" and "survey" in description
        if is_mr_survey or _LOCALISER.search(f"{image_type}/{description}"):
            return LOCALISER
    return ""


def is_label_map(frames: NDArray) -> bool:
    """Return whether `frames` are constant regions on 0, of one value or of small integers."""
    if frames.dtype.kind not in "iu" or min(frames.shape[1:]) < MIN_LABEL_MAP_SIDE:
        return False
    maximum = frames.max()

    def has_only_labels(values: NDArray) -> bool:
        return bool(maximum <= MAX_LABEL or ((values == 0) | (values == maximum)).all())

    # The central rows reject almost every scan without a pass over all pixels.
    if not maximum or not has_only_labels(frames[:, frames.shape[1] // 2]):
        return False
    if frames.min() != 0 or not has_only_labels(frames):
        return False
    interior = (frames[..., 1:] == frames[..., :-1]) & (frames[..., 1:] != 0)
    is_saturated_binary = maximum > MAX_LABEL or maximum == 1
    min_interior_fraction = 0.5 if is_saturated_binary else 0.75
    return bool(np.count_nonzero(interior) >= min_interior_fraction * np.count_nonzero(frames))


def may_have_annotation(dataset: Dataset) -> bool:
    """Return whether the image may have burnt-in text.

    BurnedInAnnotation decides. If it is missing, captures of a display are assumed to have text.
    """
    if declared := str(dataset.get("BurnedInAnnotation") or "").strip().upper():
        return declared != "NO"
    modality = get_modality(dataset)
    is_capture = "Secondary Capture" in _get_sop_class(dataset).name
    return modality == "US" or (is_capture and modality in TOMOGRAPHIC_MODALITIES)


def _get_sop_class(dataset: Dataset) -> uid.UID:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    return uid.UID(str(sop_class or ""))


def _get_normalized_text(dataset: Dataset, keyword: str) -> str:
    return re.sub(r"[^a-z]+", " ", str(dataset.get(keyword) or "").lower())
