"""Segment cases, and score the predictions against their ground-truth masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bubblenet.data.manifest import Sample
from bubblenet.data.volumes.case import REGIONS, Case
from bubblenet.data.volumes.nifti_io import Levels, read_mask
from bubblenet.files import write_bytes
from bubblenet.metrics.labelled_predictions import encode_as_integers
from bubblenet.report.overlays import render_regions
from bubblenet.storage.directories import OutputDirectory
from bubblenet.tasks.segmentation.metrics import compute_dice, compute_hausdorff95, summarize_cases
from bubblenet.tasks.segmentation.preprocess import Brain, read_brain
from bubblenet.tasks.segmentation.segmenter import compute_region_volumes

MAX_OVERLAY_COUNT = 12


def score_cases(
    segment_brain: Callable[[Brain], Levels],
    samples: Sequence[Sample],
    output_directory: OutputDirectory,
    write_overlays: bool,
) -> dict[str, Any]:
    """Return the summary's `test` entry, and write overlays of some cases if `write_overlays`."""
    case_scores = []
    overlays = []
    for case in map(Case.from_row, samples):
        brain = read_brain(case)
        target, _ = read_mask(case)
        prediction = segment_brain(brain)
        case_scores.append(_score_case(case, brain, target, prediction))
        spacing = brain.grid.spacing.tolist()
        overlays.append(
            render_regions(brain.voxels[0], target[brain.box], prediction[brain.box], spacing)
        )
    overlay_indices = _select_overlay_indices(case_scores) if write_overlays else []
    output_directory.scan_images.mkdir(parents=True, exist_ok=True)
    for index in overlay_indices:
        write_bytes(output_directory.get_scan_image_path(index + 1), overlays[index])
    overlay_rows = [index + 1 for index in overlay_indices]
    return summarize_scores(case_scores, samples) | {"pictured": overlay_rows}


def summarize_scores(
    case_scores: list[dict[str, Any]], samples: Sequence[Sample]
) -> dict[str, Any]:
    """Aggregate the scores of the cases, grouped by patient."""
    return summarize_cases(case_scores, encode_as_integers([sample.group for sample in samples]))


def _score_case(case: Case, brain: Brain, target: Levels, prediction: Levels) -> dict[str, Any]:
    spacing = brain.grid.spacing.tolist()
    masks_by_region = {
        region: (target > level, prediction > level) for level, region in enumerate(REGIONS)
    }
    return {
        "case": case.name,
        "dice": {region: compute_dice(*masks) for region, masks in masks_by_region.items()},
        "hausdorff95": {
            region: compute_hausdorff95(*masks, spacing)
            for region, masks in masks_by_region.items()
        },
        "true_ml": compute_region_volumes(target, brain),
        "predicted_ml": compute_region_volumes(prediction, brain),
    }


def _select_overlay_indices(case_scores: list[dict[str, Any]]) -> list[int]:
    """Return cases at evenly spaced ranks, from the lowest mean Dice to the highest."""
    ranked_indices = np.argsort([np.mean(list(scores["dice"].values())) for scores in case_scores])
    ranks = np.linspace(0, len(case_scores) - 1, MAX_OVERLAY_COUNT).round().astype(int)
    return ranked_indices[np.unique(ranks)].tolist()
