"""Builds a network without drawing the random weights that stored ones are about to replace."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode


class UnfilledParameters(TorchFunctionMode):
    """Within it, an operation that would fill a parameter in place does nothing, unless it copies, as loading does.

    Buffers are made as usual. Drawing CLIP's weights takes five times as long as loading them.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        subject, name = args[0] if args else kwargs.get("tensor"), getattr(func, "__name__", "")
        fills = name.endswith("_") and not name.endswith("__") and name not in ("copy_", "requires_grad_")
        return subject if fills and isinstance(subject, nn.Parameter) else func(*args, **kwargs)
