"""Grad-CAM maps of a bundle's highest-weighted member, in the coordinates of the original scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.images import Pixels, Scan
from bubblenet.data.imaging.preprocess import Region, compute_crop_region, preprocess_image
from bubblenet.data.imaging.scans import ScanReader, read_scans_sequentially
from bubblenet.data.manifest import ImageSource
from bubblenet.ensembles.bundle import Bundle
from bubblenet.metrics.scores import Labels
from bubblenet.train.grad_cam import compute_grad_cam, find_last_feature_layer

BATCH_SIZE = 8  # Small, because each scan of a batch is in memory at full resolution.


@dataclass(frozen=True)
class GradCamMap:
    """A class activation map for one scan.

    Attributes:
        scan: The scan, with its display pixels.
        region: The region of the scan that preprocessing cropped to.
        activation_map: Values in [0, 1] at the resolution of the network's last feature map, or
            None if the network has no feature map.
    """

    scan: Scan
    region: Region
    activation_map: NDArray[np.float32] | None

    def resize_to_scan(self) -> NDArray[np.float32]:
        """Return the activation map at the scan's resolution, with zeros outside `region`."""
        resized = np.zeros(self.scan.pixels.shape[:2], np.float32)
        if self.activation_map is not None:
            height, width = resized[self.region].shape
            resized[self.region] = cv2.resize(
                self.activation_map, (width, height), interpolation=cv2.INTER_CUBIC
            )
        return resized


def compute_grad_cam_maps(
    bundle: Bundle,
    sources: Sequence[ImageSource],
    target_classes: Labels,
    read_scans: ScanReader = read_scans_sequentially,
) -> Iterator[tuple[int, GradCamMap]]:
    """Yield the index of each readable source, and its Grad-CAM map for its target class."""
    member, network = bundle.top_member
    layer = find_last_feature_layer(network, member.size)

    def prepare_scan(scan: Scan) -> tuple[Scan, Region, Pixels]:
        (image,) = preprocess_image(scan.pixels, member.preprocess, [member.size])
        display_scan = replace(scan, pixels=scan.display_pixels, has_window_channels=False)
        return display_scan, compute_crop_region(scan.pixels, member.preprocess), image

    for start in range(0, len(sources), BATCH_SIZE):
        scans = enumerate(read_scans(sources[start : start + BATCH_SIZE], member.decoding), start)
        batch = {index: prepare_scan(scan) for index, scan in scans if isinstance(scan, Scan)}
        if not batch:
            continue
        maps = None
        if layer is not None:
            images = np.stack(np.broadcast_arrays(*(image for _, _, image in batch.values())))
            maps = compute_grad_cam(network, layer, images, target_classes[list(batch)])
        for row, (index, (scan, region, _)) in enumerate(batch.items()):
            yield index, GradCamMap(scan, region, None if maps is None else maps[row])
