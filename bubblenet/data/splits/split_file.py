"""Write split.csv, which records each image's split and is itself a valid `--data` table."""

from collections.abc import Sequence
from pathlib import Path

from bubblenet.data.manifest import Sample
from bubblenet.data.readers.tables import SPLIT_FILE_HEADER
from bubblenet.files import write_table


def write_split_file(path: Path, samples: Sequence[Sample]) -> None:
    """Write one row per sample. The columns slice and fold appear only if a sample has them."""
    optional_fields = [
        name
        for name in ("slice", "fold")
        if any(getattr(sample, name) is not None for sample in samples)
    ]
    extra_headings = list(
        dict.fromkeys(heading for sample in samples for heading, _ in sample.extras)
    )
    rows = (
        [
            str(sample.path),
            sample.label,
            sample.group,
            sample.split,
            sample.reason,
            *(getattr(sample, name) for name in optional_fields),
            *map(dict(sample.extras).get, extra_headings),
        ]
        for sample in samples
    )
    write_table(path, [*SPLIT_FILE_HEADER, *optional_fields, *extra_headings], rows)
