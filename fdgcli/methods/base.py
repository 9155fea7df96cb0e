"""What a method is, and what its hooks are given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from ..spec.base import Frozen

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from ..models.network import Network, Output
    from ..spec.settings import Settings

    Choices = dict[str, NDArray[Any]]  # what a method has drawn, with one value for each image


@dataclass(frozen=True)
class Batch:
    """One rank's rows of a step: the originals, then the same images under each view.

    Example:
        originals = batch.inputs[batch.views["original"]]
    """

    inputs: Tensor  # normalised float32 (rows, 3, size, size)
    labels: Tensor
    domains: Tensor  # places in `Training.domains`
    views: dict[str, slice]  # the rows of "original", and of each view by its method's name
    step: int

    def by_domain(self, values: Tensor) -> list[Tensor]:
        """Splits one value for each row by source domain. On a GPU, this waits for the device."""
        return [values[self.domains == domain] for domain in self.domains.unique()]

    def with_view(self, name: str, inputs: Tensor) -> Batch:
        """This batch with one more row for each original, which gives it its label and its domain."""
        import torch

        start, count = len(self.labels), len(inputs)
        labels, domains = (torch.cat([values, values[:count]]) for values in (self.labels, self.domains))
        views = self.views | {name: slice(start, start + count)}
        return Batch(torch.cat([self.inputs, inputs]), labels, domains, views, self.step)

    def part(self, images: slice | Tensor) -> Batch:
        """Some of the originals, by a slice, a mask or their places, each with its rows of every view."""
        import torch

        def of_each_view(values: Tensor) -> Tensor:
            return torch.cat([values[rows][images] for rows in self.views.values()])

        labels = of_each_view(self.labels)
        count = len(labels) // len(self.views)
        views = {name: slice(place * count, (place + 1) * count) for place, name in enumerate(self.views)}
        return Batch(of_each_view(self.inputs), labels, of_each_view(self.domains), views, self.step)

    def domain_parts(self) -> list[Batch]:
        """One part for each source domain in the batch. On a GPU, this waits for the device."""
        domains = self.domains[next(iter(self.views.values()))]
        return [self.part(domains == domain) for domain in domains.unique()]


class Step(Protocol):
    """What a method that owns its step works with.

    Example:
        step.loss(batch.part(slice(0, 8))).backward()
    """

    @property
    def parameters(self) -> Sequence[nn.Parameter]:
        """All that learns: the network's parameters and the methods'."""

    def loss(self, batch: Batch) -> Tensor:
        """The loss of the batch, or of a part of it, at the present weights and with the run's other methods."""

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss times a factor that keeps float16's gradients from vanishing, and that `update` takes out again."""

    def update(self) -> None:
        """Averages the gradients over the ranks, clips them, takes the optimiser's step, and clears them."""


@dataclass(frozen=True)
class Training:
    """What a method may know of its run. Nothing here comes from the target.

    Example:
        self.critic = torch.nn.Linear(training.network.width, len(training.domains))
    """

    network: Network
    settings: Settings
    domains: tuple[str, ...]  # the sources
    total_steps: int
    stored_size: int
    device: torch.device


class Rule(Protocol):
    """Chooses a run's final weights. Its fields are plain values and tensors, so `vars` of it is checkpointed."""

    stopped: bool  # ends the training

    @property
    def averages(self) -> bool:
        """Whether it gives weights that were never validated, which need statistics and a score of their own."""

    def after_step(self, network: nn.Module) -> None: ...

    def after_validation(self, network: nn.Module, step: int, accuracy: float, loss: float) -> None: ...

    def restore(self, network: nn.Module) -> tuple[int, str]:
        """Loads the chosen weights. Gives the last step that they come from, and the rule in words."""


class Method:
    """A way to train. Give a subclass a `name` and a docstring, and override the hooks that it needs.

    What a method keeps on `self` by the end of `setup` is looked after: parameters and modules are optimised, and
    they, tensors and plain values are checkpointed and kept equal across ranks. Names that start with an underscore
    are left alone.

    Example:
        class SmallLogits(Method):
            name = "small-logits"

            def penalty(self, batch, output):
                return 0.01 * output.logits.square().mean()
    """

    name: ClassVar[str]
    order: ClassVar[int] = 50  # The sort key for hooks and for run names. The name breaks ties.
    revision: ClassVar[int] = 1  # Raise it when the same options start to give other weights.
    section: ClassVar[str | None] = None  # of the settings, for fdg's methods that share their options
    stream: ClassVar[str | None] = None  # names the random numbers that `draw` gets, if the method's name does not
    needs_every_domain: ClassVar[bool] = False  # Each batch holds as many images of each of two sources or more.
    disturbs_batch_norm: ClassVar[bool] = False  # The statistics for evaluation are taken anew, without the method.
    runs_on_stored_features: ClassVar[bool] = False  # A probe can have it, though none of the step's hooks runs there.
    runs_in_cuda_graph: ClassVar[bool] = False  # Within the passes, it makes no choice and keeps no state on the host.
    scales_its_loss: ClassVar[bool] = False  # `take_step` differentiates `step.scaled(loss)`, so float16 is safe.
    _add_logged_value: Callable[[str, str, Tensor | float], None] | None = None  # The trainer sets it.

    class Options(Frozen):
        """Fields with a default and a description, which `--set NAME.FIELD=VALUE` changes.

        A field that is annotated with a `Range` is drawn from it by `fdg ablate --trials`.
        """

    def __init__(self, options: Frozen | None = None) -> None:
        self.options: Any = self.Options() if options is None else options

    def __init_subclass__(cls) -> None:
        """A claim of support covers the hooks of the class that made it, so a class with other hooks makes its own."""
        if any(inspect.isfunction(getattr(Method, name, None)) for name in vars(cls) if not name.startswith("_")):
            for claim in {"runs_on_stored_features", "runs_in_cuda_graph", "scales_its_loss"} - vars(cls).keys():
                setattr(cls, claim, False)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        section = cls.section_name()
        return cls(cls.Options.parse(settings.options.get(section, {}), "Settings", section))

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]

    @classmethod
    def section_name(cls) -> str:
        """A plug-in that extends one of fdg's methods still has options of its own."""
        return cls.section if cls.section and cls.__module__.startswith("fdgcli.") else cls.name

    @classmethod
    def overrides(cls, hook: str) -> bool:
        return getattr(cls, hook) is not getattr(Method, hook)

    def log(self, name: str, value: Tensor | float) -> None:
        """Records one number, from any hook of a step. The metrics get its mean between validations, as METHOD.NAME."""
        if self._add_logged_value:
            self._add_logged_value(self.name, name, value)

    def attach(self, network: Network) -> None:
        """Changes the network, for training and whenever the run is opened. See `Network.after_stage`."""

    def setup(self, training: Training) -> None:
        """Makes the parameters and the state that only training needs."""

    def notes(self, stored_size: int) -> list[str]:
        """What the user should know of the method on these data. It is printed, and kept in the result."""
        return []

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        """The random choices for `change_images` or a view: arrays with a value for each of a step's `count` images."""
        return {}

    def change_images(self, images: Tensor, choices: Choices) -> Tensor:
        """Changes the originals, uint8 (N, H, W, 3) at the stored size, after the views and before the crop."""
        return images

    def take_step(self, batch: Batch, step: Step) -> Tensor:
        """Leaves gradients in the parameters, which fdg applies, and gives the loss. One method may replace it."""
        loss = step.loss(batch)
        loss.backward()
        return loss

    def change_batch(self, batch: Batch) -> Batch:
        """Gives the batch that the network sees, before each forward pass."""
        return batch

    def loss(self, batch: Batch, output: Output) -> Tensor:
        """The mean cross-entropy. One method of a run may replace it."""
        from torch.nn import functional

        return functional.cross_entropy(output.logits, batch.labels)

    def penalty(self, batch: Batch, output: Output) -> Tensor | float:
        """One number, which is added to the loss, and logged as METHOD.penalty."""
        return 0.0

    def rate_factor(self) -> float:
        """The learning rate of the method's own parameters, as a multiple of the network's."""
        return 1.0

    def restarts_optimiser(self, step: int) -> bool:
        """Whether the optimiser forgets its running averages before this step."""
        return False

    def after_step(self, batch: Batch) -> None:
        """Runs after the optimiser's step, without gradients."""

    def selection(self) -> tuple[Rule, int]:
        """The rule that chooses the final weights, and the steps between validations. One method may give it."""
        raise NotImplementedError

    def before_export(self, network: Network) -> None:
        """Simplifies a copy of the network, without changing its output."""


class Tail(Method):
    """A method whose layer sits between the last feature map and its pooling. A run has one at most.

    Example:
        class Normed(Tail):
            name = "normed"

            def layer(self, channels):
                return torch.nn.LayerNorm(channels)
    """

    order = 20
    runs_on_stored_features = runs_in_cuda_graph = True

    def layer(self, channels: int) -> nn.Module:
        """From tokens (B, N, channels) to the same shape."""
        raise NotImplementedError

    def attach(self, network: Network) -> None:
        network.tail = self.layer(network.channels)
