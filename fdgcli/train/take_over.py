"""Goes on from one of fdg's own runs, whose backbone is loaded already."""

from collections.abc import Iterator, Sequence

import torch

from ..errors import first_few
from ..models.checkpoints import read_state
from ..models.network import Network
from ..spec.runs import RunFolder
from .head import classifiers


@torch.no_grad()
def take_over(network: Network, earlier: RunFolder, seen_targets: Sequence[str], knew_validation: bool) -> list[str]:
    """Loads its tail and its normalisation, and its head by the classes' names. Gives notes for the user."""
    state, blank, result = read_state(earlier.weights_file), network.state_dict(), earlier.result()
    unused = []
    for part in sorted({key.partition(".")[0] for key in state} - {"backbone"}):
        given, wanted = (
            {key: value for key, value in whole.items() if key.startswith(f"{part}.")} for whole in (state, blank)
        )
        if given.keys() == wanted.keys() and all(given[key].shape == wanted[key].shape for key in given):
            network.load_state_dict(given, strict=False)
        else:
            unused.append(part)

    names = {parameter: name for name, parameter in network.named_parameters()}
    head = [parameter for layer in classifiers(network) for parameter in layer.parameters()]
    if any(state[names[parameter]].shape[1:] != parameter.shape[1:] for parameter in head):
        head, unused = [], [*unused, "head"]  # It reads a flattened map, of another input size.
    classes = result.classes
    if head and earlier.spec().settings.has_unit_features != network.has_unit_features:
        classes, unused = (), [*unused, "head"]  # It read features of another length.
    for parameter in head:
        for row, name in enumerate(network.classes):
            parameter[row] = state[names[parameter]][classes.index(name)] if name in classes else 0
    return list(_notes(unused, seen_targets, knew_validation))


def _notes(unused: Sequence[str], seen_targets: Sequence[str], knew_validation: bool) -> Iterator[str]:
    if unused:
        yield f"These parts of the earlier run do not fit this network, and are left out: {first_few(unused)}."
    if seen_targets:
        yield f"An earlier run trained on {first_few(seen_targets)}, so that is no unseen domain for this one."
    if knew_validation:
        yield "An earlier run trained on validation images of this one, so their score is too high."
