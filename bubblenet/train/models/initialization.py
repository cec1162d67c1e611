"""Build a network without the random initialisation that loading its weights would overwrite."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The other initialisers of torch and timm call these.
RANDOM_INITIALIZERS = {
    Tensor.erfinv_,
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
}


class SkipRandomInitialization(TorchFunctionMode):
    """A context in which random in-place initialisers fill their tensor with zeros.

    Unlike the meta device, it still computes the buffers that are not in the state dict.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in RANDOM_INITIALIZERS:
            return func(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor
