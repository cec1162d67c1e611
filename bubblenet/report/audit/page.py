"""Rendering of audit.html."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bubblenet.data.cache.image_cache import ImageSet
from bubblenet.data.manifest import ImageSource
from bubblenet.files import write_text
from bubblenet.report.audit.audit_messages import QUALITY_METRICS, format_audit_summary
from bubblenet.report.audit.thumbnails import render_thumbnails
from bubblenet.report.html import render_template

MAX_ITEMS_PER_SECTION = 60  # audit.json lists all items.
# A pair goes into the first section whose key is truthy in it. Every pair has a "kind".
SECTION_TITLES = {
    "labels_differ": "Duplicates with different labels",
    "splits_differ": "Duplicates in different input splits",
    "patients_differ": "Duplicates with different patient IDs",
    "kind": "Other duplicates",
}


def write_audit_page(
    path: Path,
    findings: dict[str, Any],
    preprocessing_samples: Sequence[dict[str, Any]],
    image_set: ImageSet,
    root: Path,
) -> None:
    """Write audit.html for `findings`, the content of audit.json. `root` is the cache directory."""
    sections = _group_pairs_by_section(findings["copies"])
    displayed_sources = [
        _get_image_source(image)
        for pairs in sections.values()
        for pair in pairs[:MAX_ITEMS_PER_SECTION]
        for image in pair["images"]
    ]
    thumbnails = render_thumbnails(displayed_sources, image_set, root)
    directories = {os.path.dirname(source.path) for source in image_set.sources}  # noqa: PTH120
    # The page may be shared, so it must not reveal the absolute location of the data.
    common_prefix = os.path.commonpath(directories or ["."]) + os.sep
    filters = {
        "thumbnail": lambda image: thumbnails[_get_image_source(image)],
        "relative_path": lambda image: str(_get_image_source(image)).removeprefix(common_prefix),
    }
    html = render_template(
        "audit/page.html",
        filters,
        findings=findings,
        messages=format_audit_summary(findings),
        sections=sections,
        max_items=MAX_ITEMS_PER_SECTION,
        samples=preprocessing_samples,
        quality_metrics=QUALITY_METRICS,
    )
    write_text(path, html)


def _group_pairs_by_section(pairs: Sequence[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    sections: dict[str, list[dict[str, Any]]] = {title: [] for title in SECTION_TITLES.values()}
    # Pairs with the lowest agreement come first, because they need visual inspection. Exact
    # duplicates have no agreement score, and come last.
    for pair in sorted(pairs, key=lambda pair: pair["agreement"] or 2):
        title = next(title for key, title in SECTION_TITLES.items() if pair[key])
        sections[title].append(pair)
    return sections


def _get_image_source(image: dict[str, Any]) -> ImageSource:
    return ImageSource(Path(image["path"]), image["slice"])
