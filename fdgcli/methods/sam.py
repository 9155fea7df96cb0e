"""Both passes make the same random draws, and batch norm keeps the statistics of the first.

Under torchrun, each rank finds its own worst weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeFloat

from ..spec.base import Frozen
from ..spec.ranges import LogUniform
from .base import Batch, Method, Step, Training

if TYPE_CHECKING:
    from torch import Tensor


class Sam(Method):
    """SAM (Foret et al., 2021): take the gradient at the worst weights nearby, which favours flat minima."""

    name = "sam"
    scales_its_loss = True

    class Options(Frozen):
        rho: Annotated[NonNegativeFloat, LogUniform(0.01, 0.1)] = Field(
            0.05, description="The distance from the weights to the point where the gradient is taken."
        )

    def setup(self, training: Training) -> None:
        self._network = training.network

    def take_step(self, batch: Batch, step: Step) -> Tensor:
        import torch

        from ..models.norms import momentum_of

        # Both passes make the same random draws, so that they see one loss.
        with torch.random.fork_rng([batch.inputs.device] if batch.inputs.is_cuda else []):
            loss = step.loss(batch)
        gradients = torch.autograd.grad(step.scaled(loss), step.parameters, materialize_grads=True)
        length = torch.nn.utils.get_total_norm(gradients)
        weights = [parameter.detach() for parameter in step.parameters]
        before = [weight.clone() for weight in weights]
        # Where float16 overflows, the weights stay. The second pass then overflows too, and the step is skipped.
        shifts = torch._foreach_mul(gradients, self.options.rho / (length + 1e-12))
        torch._foreach_add_(weights, [shift.nan_to_num_(0) for shift in shifts])
        with momentum_of(self._network, 0.0):  # The running statistics are those of the real weights.
            step.scaled(step.loss(batch)).backward()
        torch._foreach_copy_(weights, before)
        return loss
