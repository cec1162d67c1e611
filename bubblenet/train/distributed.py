"""Distributed data-parallel (DDP) training that reproduces the result of a single process.

All ranks draw the same batches and random numbers, and each processes its shard of every batch.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class DistributedContext:
    """The rank of one process, and collective operations that also work without a process group.

    If `world_size` > 1, torch's default process group must be initialised.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def get_shard(self, item_count: int) -> slice:
        """Return this rank's slice. The shards partition the items, in rank order."""
        start = item_count * self.rank // self.world_size
        stop = item_count * (self.rank + 1) // self.world_size
        return slice(start, stop)

    def wrap_network(self, network: nn.Module, static_graph: bool = False) -> nn.Module:
        """Wrap `network` in DistributedDataParallel if there are several ranks.

        `static_graph` declares that every step runs the same operations, as a CUDA graph requires.
        """
        if not self.is_distributed:
            return network
        # Many backbones contain layers that feature extraction does not use.
        ddp_network = DistributedDataParallel(
            network, find_unused_parameters=not static_graph, static_graph=static_graph
        )
        # `_SyncBatchMode` keeps the buffers equal. The constructor's option for this has different
        # names in the supported versions of torch.
        ddp_network.broadcast_buffers = False
        return ddp_network

    def synchronize_batch(self, batch_size: int) -> AbstractContextManager[Any]:
        """Return a context in which BatchNorm and the head's dropout act on the global batch."""
        if not self.is_distributed:
            return nullcontext()
        return _SyncBatchMode(batch_size, self.get_shard(batch_size))

    def all_reduce_min(self, value: float) -> float:
        """Return the minimum of `value` over all ranks."""
        if not self.is_distributed:
            return value
        tensor = torch.tensor(value, dtype=torch.float64)  # On the CPU, to avoid a GPU sync.
        distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return tensor.item()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the differentiable sum of `tensor` over all ranks."""
        return _AllReduceSum.apply(tensor) if self.is_distributed else tensor

    def all_gather(self, arrays: list[NDArray[np.float64]]) -> NDArray[np.float64]:
        """Concatenate the `arrays` of all ranks, in rank order."""
        arrays_by_rank = [arrays] * self.world_size
        if self.is_distributed:
            distributed.all_gather_object(arrays_by_rank, arrays)
        return np.concatenate([array for rank_arrays in arrays_by_rank for array in rank_arrays])


SINGLE_PROCESS = DistributedContext()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradients[0])


class _SyncBatchMode(TorchFunctionMode):
    """Synchronises BatchNorm statistics and the head's dropout masks across ranks.

    `torch.nn.SyncBatchNorm` cannot replace it. That layer raises a ValueError on CPU tensors, and
    ranks train on CPUs when a node's GPUs are unusable. `convert_sync_batchnorm` also replaces
    every BatchNorm subclass with the plain layer, which drops the activation of timm's
    `BatchNormAct2d` and the `forward` of a custom subclass.
    """

    def __init__(self, batch_size: int, shard: slice) -> None:
        super().__init__()
        self._batch_size = batch_size
        self._shard = shard

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return _apply_sync_batch_norm(*args, **kwargs)
        if func is functional.dropout and kwargs["training"]:
            (features,) = args
            if features.ndim == 2 and len(features) == self._shard.stop - self._shard.start:
                mask = func(features.new_ones(self._batch_size, features.shape[1]), kwargs["p"])
                return features * mask[self._shard]
        return func(*args, **kwargs)


def _apply_sync_batch_norm(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Compute `functional.batch_norm` in training mode, from the moments of all ranks' shards."""
    inputs = features.float()
    reduced_dims = [0, *range(2, features.ndim)]
    shard_variance, shard_mean = torch.var_mean(inputs, reduced_dims, correction=0)
    variance = shard_variance.double()
    mean = shard_mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, value_sum, square_sum = _AllReduceSum.apply(moments * (inputs.numel() // len(mean)))
    mean = value_sum / count
    variance = square_sum / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    channel_shape = [-1] + [1] * (features.ndim - 2)
    scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
    outputs = (inputs - mean.float().view(channel_shape)) * scale.view(channel_shape)
    if bias is not None:
        outputs = outputs + bias.view(channel_shape)
    return outputs.to(features.dtype)
