"""The rules that choose a run's final weights. They see source validation scores and nothing else."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ..models.checkpoints import State
from ..models.network import Network

# SWAD's two patiences, in segments.
_START_PATIENCE, _END_PATIENCE = 3, 6


class Rule(Protocol):
    """A rule's fields are plain values and tensors, so `vars` of it goes into a checkpoint."""

    stopped: bool

    def after_step(self, network: Network) -> None: ...

    def after_validation(self, network: Network, step: int, accuracy: float, loss: float) -> None: ...

    def restore(self, network: Network) -> tuple[int, str]:
        """Loads the chosen weights. Gives the last step that they come from, and the rule in words."""


@dataclass
class BestValidation:
    accuracy: float = -1.0
    step: int = 0
    weights: State = field(default_factory=dict)
    stopped: bool = False

    def after_step(self, network: Network) -> None:
        pass

    def after_validation(self, network: Network, step: int, accuracy: float, loss: float) -> None:
        if accuracy > self.accuracy:
            self.accuracy, self.step = accuracy, step
            self.weights = {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}

    def restore(self, network: Network) -> tuple[int, str]:
        network.load_state_dict(self.weights)
        return self.step, "best source validation accuracy"


Segment = dict[str, Any]  # the mean `weights` over `steps` steps up to step `end`, and the `loss` there


@dataclass
class Swad:
    """Stochastic weight averaging, densely (Cha et al., 2021): the mean over the valley of the validation loss."""

    tolerance: float
    running: list[Tensor] = field(default_factory=list)
    running_steps: int = 0
    waiting: list[Segment] = field(default_factory=list)  # candidates for the start, or above the threshold
    valley: Segment | None = None
    threshold: float = 0.0
    stopped: bool = False

    @torch.no_grad()
    def after_step(self, network: Network) -> None:
        weights = [parameter.detach() for parameter in network.parameters()]
        self.running_steps += 1
        if self.running_steps == 1:
            self.running = [weight.clone() for weight in weights]
        else:
            if self.running[0].device != weights[0].device:  # after a resume
                self.running = [mean.to(weights[0].device) for mean in self.running]
            torch._foreach_lerp_(self.running, weights, 1 / self.running_steps)

    def after_validation(self, network: Network, step: int, accuracy: float, loss: float) -> None:
        weights = [mean.cpu() for mean in self.running]
        self.waiting.append({"weights": weights, "steps": self.running_steps, "end": step, "loss": loss})
        self.running, self.running_steps = [], 0
        if self.valley is None:
            self.waiting = self.waiting[-_START_PATIENCE:]
            losses = [segment["loss"] for segment in self.waiting]
            if len(losses) < _START_PATIENCE or losses[0] > min(losses):
                return
            self.threshold = self.tolerance * sum(losses) / len(losses)
        while any(segment["loss"] <= self.threshold for segment in self.waiting):
            self._absorb(self.waiting.pop(0))
        self.stopped = len(self.waiting) == _END_PATIENCE

    @torch.no_grad()
    def restore(self, network: Network) -> tuple[int, str]:
        found_start = self.valley is not None
        for segment in () if self.stopped else self.waiting if found_start else self.waiting[-1:]:
            self._absorb(segment)
        assert self.valley is not None
        for parameter, mean in zip(network.parameters(), self.valley["weights"], strict=True):
            parameter.copy_(mean)
        end, steps = self.valley["end"], self.valley["steps"]
        rule = "SWAD on source validation loss" if found_start else "SWAD found no start, so its last segment"
        return end, f"{rule} (steps {end - steps + 1} to {end})"

    def _absorb(self, segment: Segment) -> None:
        if self.valley is not None:
            steps = self.valley["steps"] + segment["steps"]
            weights = torch._foreach_lerp(self.valley["weights"], segment["weights"], segment["steps"] / steps)
            segment = segment | {"weights": list(weights), "steps": steps}
        self.valley = segment
