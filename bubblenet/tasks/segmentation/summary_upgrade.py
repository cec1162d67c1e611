"""Convert a format 1 segmentation summary, whose confidence intervals are narrower."""

from typing import Any

import numpy as np

from bubblenet.tasks.segmentation.metrics import summarize_cases


def recompute_region_intervals(summary: dict[str, Any]) -> None:
    """Recompute, in place, the intervals of each split that has one case per patient.

    Other splits are unchanged, because the summary does not store a case's patient.
    """
    for split in ("val", "test"):
        scores = summary[split]
        if scores and summary["data"][split]["images"] == summary["data"][split]["groups"]:
            scores.update(summarize_cases(scores["cases"], np.arange(len(scores["cases"]))))
