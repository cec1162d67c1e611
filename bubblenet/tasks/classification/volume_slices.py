"""Read BraTS cases as 2D slices that are labelled by their masks."""

from bubblenet.config.schema import Config
from bubblenet.data.cache.access import open_cache_root
from bubblenet.data.manifest import Manifest
from bubblenet.data.volumes.discovery import build_case_manifest, find_cases, validate_cases
from bubblenet.data.volumes.slices import build_slice_manifest
from bubblenet.experiment.inputs import resolve_data_path


def read_volume_slices(config: Config, modality: str) -> Manifest | None:
    """Return the slices of `modality`, or None if the data has no case with a mask."""
    settings = config.data
    source = resolve_data_path(config)
    cases = find_cases(source, settings.literal_values)
    if not any("seg" in case.files for case in cases):
        return None
    cases = validate_cases(cases, source, require_masks=True)
    # A slice's label only says whether its mask is empty, so the label convention is irrelevant.
    manifest = build_case_manifest(
        cases, source, settings.patient_pattern, settings.literal_values, "brats"
    )
    return build_slice_manifest(manifest, modality, settings.slice_step, open_cache_root(config))
