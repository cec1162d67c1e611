"""Preprocess one image for several models, without repeating shared steps."""

from collections.abc import Iterable, Sequence

from bubblenet.config.sections.preprocess import Preprocess
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import Pixels
from bubblenet.data.imaging.preprocess import preprocess_image

View = tuple[Preprocess, int]  # A model's preprocessing settings and input size.


def prepare_views(pixels: Pixels, views: Sequence[View]) -> dict[View, Pixels]:
    """Return the image for each view, in order. Equal settings are applied only once."""
    image_by_view: dict[View, Pixels] = {}
    for settings in {settings for settings, _ in views}:
        matching_views = [view for view in views if view[0] == settings]
        images = preprocess_image(pixels, settings, [size for _, size in matching_views])
        image_by_view.update(zip(matching_views, images, strict=True))
    return {view: image_by_view[view] for view in views}


def group_by_decoding(views: Iterable[View]) -> dict[Decoding, list[View]]:
    """Return the distinct views, grouped by the decoding that they need."""
    groups: dict[Decoding, list[View]] = {}
    for view in dict.fromkeys(views):
        groups.setdefault(Decoding.from_settings(view[0]), []).append(view)
    return groups
