"""One training step: the network's output, the methods' loss, and the update."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from fdg_kernels.frozen_norm import FastFrozenNorms

from ..errors import FdgError
from ..methods.base import Batch, Method
from ..models.network import Network, Output
from ..models.norms import momentum_of
from ..models.second_order import TwiceDifferentiable
from ..runtime.hardware import Hardware
from ..spec.settings import Settings
from .graph import GraphedPasses, takes_graph
from .logged_values import LoggedValues, describe
from .method_state import MethodState
from .optimise import make_optimizer, restart, set_learning_rate


class Objective(nn.Module):
    """From a batch to its loss. It holds all that is optimised, so that DDP sees the methods' parameters too."""

    def __init__(self, network: Network, methods: Sequence[Method], settings: Settings, hardware: Hardware) -> None:
        super().__init__()
        self.network, self.method_state = network, MethodState(methods, hardware.device)
        self._loss = next((method for method in methods if method.overrides("loss")), Method()).loss
        self.logged = LoggedValues(hardware.device)
        for method in methods:
            method._add_logged_value = self.logged.add
        self._penalisers = [method for method in methods if method.overrides("penalty")]
        self._last_map: Callable[[Tensor], Tensor] = network.last_map
        if hardware.compile:
            self._last_map = torch.compile(network.last_map)
        self._views_go_apart = settings.batch_norm == "per-view"

    def forward(self, batch: Batch) -> Tensor:
        last_map = self._map_of_each_view(batch) if self._views_go_apart else self._last_map(batch.inputs)
        output = Output(self.network.classify(last_map).float(), last_map, self.network)
        loss = _one_number(self._loss(batch, output), "A method's loss")
        for method in self._penalisers:
            penalty = method.penalty(batch, output)
            self.logged.add(method.name, "penalty", penalty)
            loss = loss + penalty
        return loss

    def _map_of_each_view(self, batch: Batch) -> Tensor:
        """Each view is normalised by its own statistics. Evaluation sees originals, so only theirs are kept."""
        originals, *views = (batch.inputs[rows] for rows in batch.views.values())
        maps = [self._last_map(originals)]
        with momentum_of(self.network, 0.0):
            maps += map(self._last_map, views)
        return torch.cat(maps)


class Learner:
    """It is the `Step` of a method that owns its step. Nothing here waits for the device, unless a method does."""

    def __init__(self, network: Network, methods: Sequence[Method], settings: Settings, hardware: Hardware) -> None:
        """The network is on its device, and the methods are set up."""
        self.network, self.methods = network, methods
        self._owner = next((method for method in methods if method.overrides("take_step")), None)
        if hardware.precision == "float16" and self._owner and not self._owner.scales_its_loss:
            hardware = replace(hardware, precision="float32")
        self.hardware, self._clip_norm, self._has_plugins = hardware, settings.clip_norm, bool(settings.plugins)
        self._objective = Objective(network, methods, settings, hardware)
        self.method_state, self.logged = self._objective.method_state, self._objective.logged
        self.parameters = [parameter for parameter in self._objective.parameters() if parameter.requires_grad]
        of_methods = self.method_state.rate_factors()
        self.optimizer = make_optimizer(network, of_methods, settings)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "float16")
        self._graph = GraphedPasses(self._objective, self.logged) if takes_graph(settings, methods, hardware) else None
        self._arithmetic_mode: Callable[[], AbstractContextManager[object]] = nullcontext
        # None of fdg's own methods needs a second derivative of the backbone, and that mode slows each operator.
        if settings.plugins and not hardware.compile:
            self._arithmetic_mode = TwiceDifferentiable
        elif self._graph:
            self._arithmetic_mode = FastFrozenNorms
        self._synchronised: nn.Module = self._objective
        if hardware.ranks > 1 and not self._owner:  # DDP expects one forward and one backward pass in a step.
            may_skip_some = bool(settings.plugins or of_methods)
            self._synchronised = DistributedDataParallel(
                self._objective, gradient_as_bucket_view=True, find_unused_parameters=may_skip_some
            )
        elif hardware.ranks > 1:
            hardware.broadcast_from_rank_0([parameter.detach() for parameter in self.parameters])

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def step(self, batch: Batch, lr: float) -> Tensor:
        self.logged.is_open = True
        set_learning_rate(self.optimizer, lr)
        if any(method.restarts_optimiser(batch.step) for method in self.methods):
            restart(self.optimizer)
        if self._owner:
            self._whole_rows = len(batch.labels)
            loss = _one_number(self._owner.take_step(batch, self), f"What take_step of '{self._owner.name}' gives")
        else:
            batch = self._changed(batch)
            loss = self._graph.run(self._backward, batch) if self._graph else self._backward(batch)
        self.update()
        with torch.no_grad():
            for method in self.methods:
                method.after_step(batch)
            if self.hardware.ranks > 1:
                self.hardware.broadcast_from_rank_0(self.method_state.tensors())
        self.logged.is_open = False
        return loss.detach()

    def loss(self, batch: Batch) -> Tensor:
        in_need = [method.name for method in self.methods if method.needs_every_domain and method is not self._owner]
        if self._owner and in_need and len(batch.labels) != self._whole_rows:
            raise FdgError(
                f"'{in_need[0]}' compares the sources within a whole batch, and '{self._owner.name}' takes the batch "
                "apart. Choose one."
            )
        return self._forward(self._changed(batch))

    def scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss)

    def update(self) -> None:
        if self._owner:  # A fused optimiser misreads a gradient that is laid out otherwise than its parameter.
            for parameter in self.parameters:
                if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
                    parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
        if self._owner and self.hardware.ranks > 1:
            _average_gradients(self.parameters, self.hardware.ranks, ranks_may_differ=self._has_plugins)
        if all(parameter.grad is None for parameter in self.parameters):  # The owner has taken its last step itself.
            return
        if self._clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _changed(self, batch: Batch) -> Batch:
        for method in self.methods:
            batch = method.change_batch(batch)
        return batch

    def _forward(self, batch: Batch) -> Tensor:
        with self.hardware.fast_arithmetic(), self._arithmetic_mode():
            loss: Tensor = self._synchronised(batch)
        return loss

    def _backward(self, batch: Batch) -> Tensor:
        loss = self._forward(batch)
        self.scaled(loss).backward()
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("network", "method_state", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("network", "method_state", "optimizer"):
            getattr(self, name).load_state_dict(state[name])
        if state["scaler"]:  # It is empty unless the run was in float16.
            self.scaler.load_state_dict(state["scaler"])


def _average_gradients(parameters: Sequence[nn.Parameter], ranks: int, ranks_may_differ: bool) -> None:
    """A parameter keeps no gradient only if no rank gave it one. Asking the other ranks waits for the device."""
    in_use = [parameter.grad is not None for parameter in parameters]
    if ranks_may_differ:
        distributed.all_reduce(users := torch.tensor(in_use, device=parameters[0].device).int())
        in_use = users.tolist()
    for parameter in compress(parameters, in_use):
        total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        distributed.all_reduce(total := total.contiguous())
        parameter.grad = torch.empty_like(parameter).copy_(total / ranks)


def _one_number(loss: object, what: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.ndim:
        raise FdgError(f"{what} must be a tensor of one number, not {describe(loss)}.")
    return loss
