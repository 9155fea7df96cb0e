"""The inner steps are those of the recipe's optimiser, where DomainBed's are Adam's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..spec.base import Frozen, PositiveShare
from ..spec.ranges import Choice
from .base import Batch, Method, Step, Training

if TYPE_CHECKING:
    from torch import Tensor


class Fish(Method):
    """Fish (Shi et al., 2022): step on each source in turn, then keep a share of the way, which aligns gradients."""

    name = "fish"
    needs_every_domain = scales_its_loss = True

    class Options(Frozen):
        meta_lr: Annotated[PositiveShare, Choice((0.05, 0.1, 0.5))] = Field(
            0.5, description="The share that is kept of the way that the steps on the sources went."
        )

    def setup(self, training: Training) -> None:
        self._network, self._domain_count = training.network, len(training.domains)

    def take_step(self, batch: Batch, step: Step) -> Tensor:
        import torch

        statistics = [buffer for buffer in self._network.buffers() if buffer.is_floating_point()]
        weights = [tensor.detach() for tensor in (*step.parameters, *statistics)]
        before = [weight.clone() for weight in weights]
        # The originals hold the sources in equal blocks, so the parts need no wait for the device.
        per_domain, losses = len(batch.labels) // len(batch.views) // self._domain_count, []
        for domain in range(self._domain_count):
            loss = step.loss(batch.part(slice(domain * per_domain, (domain + 1) * per_domain)))
            step.scaled(loss).backward()
            step.update()
            losses.append(loss.detach())
        for weight, start in zip(weights, before, strict=True):
            weight.lerp_(start, 1 - self.options.meta_lr)
        return torch.stack(losses).mean()
