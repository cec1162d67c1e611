"""The 3D U-Net, its Dice and cross-entropy loss, and sliding-window inference."""

import io
from contextlib import redirect_stdout

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet
from torch import Tensor, nn
from torch.nn import functional

from bubblenet.data.volumes.case import MODALITIES, REGIONS
from bubblenet.data.volumes.nifti_io import Voxels
from bubblenet.tasks.segmentation.settings import Volume
from bubblenet.train.distributed import SINGLE_PROCESS, DistributedContext

WIDTH_MULTIPLIERS = (1, 2, 4, 8, 8, 1)  # Five encoder levels, then the last decoder level.
# Tumour voxels are rare. With this output bias, a short stage need not learn that prior.
INITIAL_LOGIT = -3.0


class UNet(nn.Module):
    """MONAI's `BasicUNet`, which maps the modalities to one logit per voxel and region."""

    def __init__(self, settings: Volume) -> None:
        super().__init__()
        self._settings = settings
        with redirect_stdout(io.StringIO()):  # The constructor prints `features`.
            self.body = BasicUNet(
                spatial_dims=3,
                in_channels=len(MODALITIES),
                out_channels=len(REGIONS),
                features=[settings.width * multiplier for multiplier in WIDTH_MULTIPLIERS],
                act=("relu", {"inplace": True}),
                norm="batch",
                bias=False,
            )
        nn.init.constant_(self.body.get_parameter("final_conv.bias"), INITIAL_LOGIT)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, patches: Tensor) -> Tensor:
        return self.body(patches.contiguous(memory_format=torch.channels_last_3d))

    def compute_losses(
        self, logits: Tensor, targets: Tensor, distributed: DistributedContext = SINGLE_PROCESS
    ) -> Tensor:
        """Return the weighted mean of soft Dice loss and cross-entropy, repeated for each patch.

        Dice is pooled over the batch of all ranks, because a patch may contain no tumour.
        """
        probabilities = logits.sigmoid()
        axes = (0, 2, 3, 4)  # All except the region axis.
        sums = [(probabilities * targets).sum(axes), (probabilities + targets).sum(axes)]
        intersections, cardinalities = distributed.all_reduce_sum(torch.stack(sums))
        dice = ((2 * intersections + 1) / (cardinalities + 1)).mean()
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets)
        return cross_entropy.lerp(1 - dice, self._settings.dice_weight).expand(len(logits))

    @torch.inference_mode()
    def predict_probabilities(self, voxels: Voxels, flip_tta: bool) -> Voxels:
        """Return each region's probabilities for a volume, by Gaussian-weighted sliding windows.

        With `flip_tta`, each window is averaged with the prediction for its left-right flip.
        """

        def predict_window(patches: Tensor) -> Tensor:
            probabilities = self(patches).float().sigmoid()
            if not flip_tta:
                return probabilities
            return (probabilities + self(patches.flip(2)).float().sigmoid().flip(2)) / 2

        self.eval()
        volume = torch.from_numpy(np.ascontiguousarray(voxels, np.float32))[None]
        output = sliding_window_inference(
            volume.to(next(self.parameters()).device),
            roi_size=self._settings.patch,
            sw_batch_size=1,
            predictor=predict_window,
            overlap=self._settings.overlap,
            mode="gaussian",
        )
        assert isinstance(output, Tensor)
        return output[0].cpu().numpy()
