"""A step's forward and backward passes as one CUDA graph, which spares the host hundreds of launches."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..errors import FdgError
from ..methods.base import Batch, Method
from ..runtime.hardware import Hardware
from ..spec import catalog
from ..spec.settings import Settings
from .logged_values import LoggedValues

log = logging.getLogger(__name__)

Passes = Callable[[], tuple[Tensor, list[Tensor | None]]]  # gives the loss, and each parameter's gradient

_WARM_UPS = 3  # cuDNN chooses its kernels, and modules build their constants.
_MOST_ERROR = 0.05  # A GPU's sums have no fixed order, and bfloat16 keeps 8 bits.


def takes_graph(settings: Settings, methods: Sequence[Method], hardware: Hardware) -> bool:
    """Unless it is asked for, only fdg's own methods and the catalog's backbones get one: their code is known."""
    obstacle = _obstacle(methods, hardware)
    if hardware.cuda_graph is None:
        return hardware.is_cuda and not obstacle and not settings.plugins and settings.backbone in catalog.backbones()
    if hardware.cuda_graph and obstacle:
        raise FdgError(obstacle)
    return hardware.cuda_graph


def _obstacle(methods: Sequence[Method], hardware: Hardware) -> str | None:
    """A graph replays the device's work alone, so no choice within the passes may be the host's."""
    if hardware.ranks > 1 or hardware.compile:
        return "--cuda-graph works with neither torchrun nor --compile. Leave one out."
    for method in methods:
        if not method.runs_in_cuda_graph:
            return f"'{method.name}' does not declare runs_in_cuda_graph, so leave out --cuda-graph."
    return None


def capture(passes: Passes) -> Passes:
    """The result replays `passes`, into the same tensors each time."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UPS):
            passes()
    torch.cuda.current_stream().wait_stream(side)
    # Other threads go on meanwhile, with batches and checkpoints.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        results = passes()

    def replay() -> tuple[Tensor, list[Tensor | None]]:
        graph.replay()
        return results

    return replay


class GraphedPasses:
    """Captures again when the images grow, and checks each graph against the plain passes."""

    def __init__(self, objective: nn.Module, logged: LoggedValues) -> None:
        self._objective, self._logged = objective, logged
        self._parameters = list(objective.parameters())
        self._graph: tuple[Batch, Passes] | None = None

    def run(self, backward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Does what `backward` does: gives the batch's loss, and leaves its gradients in the parameters."""
        if self._graph is None or self._graph[0].inputs.shape != batch.inputs.shape:
            self._graph = None  # Frees its memory first.
            with self._logged.undone():
                self._graph = self._checked_graph(backward, batch)
        fixed, replay = self._graph
        fixed.inputs.copy_(batch.inputs)
        fixed.labels.copy_(batch.labels)
        fixed.domains.copy_(batch.domains)
        loss, gradients = replay()
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss

    def _checked_graph(self, backward: Callable[[Batch], Tensor], batch: Batch) -> tuple[Batch, Passes]:
        """Leaves the running statistics and the generators as they were."""
        fixed = replace(batch, inputs=batch.inputs.clone(), labels=batch.labels.clone(), domains=batch.domains.clone())
        buffers = {buffer: buffer.clone() for buffer in self._objective.buffers()}
        devices = [batch.inputs.device] if batch.inputs.is_cuda else []

        def passes() -> tuple[Tensor, list[Tensor | None]]:
            self._objective.zero_grad()
            return backward(fixed), [parameter.grad for parameter in self._parameters]

        def outcome(run: Passes) -> Tensor:
            with torch.random.fork_rng(devices):
                loss, gradients = run()
            # Loss scaling may overflow in the first steps, which are then skipped.
            norms = [gradient.norm() for gradient in gradients if gradient is not None]
            return torch.stack([loss, *norms]).nan_to_num(0, 0, 0)

        expected = outcome(passes)
        with torch.random.fork_rng(devices):
            replay = capture(passes)
        error = ((outcome(replay) - expected).norm() / expected.norm().clamp(min=1e-12)).item()
        if error > _MOST_ERROR:
            raise FdgError(f"The CUDA graph differs from the plain step by {error:.0%}. Add --no-cuda-graph.")
        log.info("Captured the step at %d pixels as a CUDA graph.", batch.inputs.shape[-1])
        for buffer, before in buffers.items():
            buffer.copy_(before)
        return fixed, replay
