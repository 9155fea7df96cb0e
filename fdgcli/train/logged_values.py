"""The values that methods log during a step, such as their penalties."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..errors import FdgError

Totals = dict[str, list[float]]  # for each name, the sum of its values and their count


class LoggedValues:
    """Sums them on the device, in place. So logging never waits for it, and a CUDA graph replays the sums."""

    def __init__(self, device: torch.device) -> None:
        self.is_open = False  # A method's layer may log in validation too, which is no part of a step.
        self._device = device
        self._totals: dict[str, Tensor] = {}

    def add(self, method: str, name: str, value: Tensor | float) -> None:
        if not (value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, float | int)):
            raise FdgError(f"The {name} of '{method}' must be one number, not {describe(value)}.")
        if not self.is_open:
            return
        if (key := f"{method}.{name}") not in self._totals:
            self._totals[key] = torch.zeros(2, device=self._device)
        total, count = self._totals[key]
        total += value.detach() if isinstance(value, Tensor) else value
        count += 1

    @contextmanager
    def undone(self) -> Iterator[None]:
        """For the trial passes of a CUDA graph, which are no steps."""
        before = {key: totals.clone() for key, totals in self._totals.items()}
        yield
        for key, totals in self._totals.items():
            totals.copy_(before.get(key, torch.zeros_like(totals)))

    def take(self) -> Totals:
        """What was logged since the last call. It waits for the device."""
        taken = {key: totals.tolist() for key, totals in self._totals.items()}
        for totals in self._totals.values():
            totals.zero_()
        return {key: [total, count] for key, (total, count) in taken.items() if count}


def describe(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
