"""Convert cases to a two-class data set of slices, labelled by their masks."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bubblenet.data.cache.access import load_or_compute
from bubblenet.data.formats.nifti import split_into_slices
from bubblenet.data.manifest import Manifest, Sample
from bubblenet.data.volumes.case import SEG, Case
from bubblenet.data.volumes.nifti_io import VOLUME_CACHE_VERSION, read_mask, read_volume
from bubblenet.data.volumes.threads import map_in_threads

# Of the largest brain area in the case. Nearly empty slices would inflate the specificity.
MIN_BRAIN_AREA_FRACTION = 0.1
CLASS_NAMES = ("normal", "tumour")


def build_slice_manifest(cases: Manifest, modality: str, step: int, cache_root: Path) -> Manifest:
    """Return a manifest with every `step`-th brain slice of each case's `modality` volume."""

    def create_slice_samples(case_index: int) -> list[Sample]:
        sample = cases.samples[case_index]
        case = Case.from_row(sample)
        scan_path = case.files[modality]
        mask_path = case.files[SEG]
        file_stats = [
            (str(path), path.stat().st_size, path.stat().st_mtime_ns)
            for path in (scan_path, mask_path)
        ]
        key = ("slices", VOLUME_CACHE_VERSION, file_stats)
        slice_labels = load_or_compute(cache_root, key, lambda _: _label_slices(case, modality))
        case_columns = (*case.files, "case")
        extra_cells = [(name, value) for name, value in sample.extras if name not in case_columns]
        extras = (("mask", str(mask_path)), *extra_cells)
        return [
            replace(
                sample, path=scan_path, label=CLASS_NAMES[has_tumour], slice=index, extras=extras
            )
            for index, has_tumour in slice_labels[step // 2 :: step]
        ]

    samples_by_case = map_in_threads(create_slice_samples, len(cases.samples))
    return replace(cases, samples=[sample for samples in samples_by_case for sample in samples])


def _label_slices(case: Case, modality: str) -> list[tuple[int, bool]]:
    """Return the index of each slice that contains brain, and whether it contains tumour."""
    path = case.files[modality]
    brain_areas = split_into_slices(read_volume(case, modality) != 0, path).sum((1, 2))
    tumour_areas = np.count_nonzero(split_into_slices(read_mask(case)[0], path), axis=(1, 2))
    min_area = MIN_BRAIN_AREA_FRACTION * brain_areas.max()
    return [
        (index, bool(tumour_areas[index]))
        for index, area in enumerate(brain_areas)
        if area >= min_area
    ]
