"""A site's class mix (its class priors): as the user states it, and as labels measure it. It is never guessed."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fdg_kernels.definitions import Ints

from ..data.shards import Shards
from ..errors import FdgError
from ..evaluate.seen_images import source_rows
from ..evaluate.trained import DataMissing, Trained
from ..spec.workspace import Workspace
from .labels import find_class

Shares = NDArray[np.float64]  # one for each class, with a sum of 1

# Before any label, three things are equally likely: the mix is as stated (or even), as the run predicts, or like
# neither. Each is a Dirichlet prior that is worth so many labels of each class. The suite of sites chose them.
_FIRM, _VAGUE = 100, 0.02
_PAIR = re.compile("([^=]+)=?([^,]*),?")  # A name may hold commas, so only the first one after = ends a pair.


def stated_mix(mix: str | Mapping[str, float], run: Trained, workspace: Workspace) -> Shares:
    if mix != "sources":
        return parse_mix(mix, run.result.classes)
    try:
        shards = Shards(run.data_folder(workspace))
    except DataMissing:
        raise FdgError(f"--mix sources needs the run's data ({run.spec.dataset}). State the shares instead.") from None
    counts = Counter(
        shards.class_names[label] for rows in source_rows(run.folder, shards) for label in shards.labels[rows]
    )
    return parse_mix({name: counts[name] for name in run.result.classes}, run.result.classes)


def parse_mix(mix: str | Mapping[str, float], classes: Sequence[str]) -> Shares:
    """`even`, or `good=95,worn=5`. A class that is left out is absent."""
    if mix == "even":
        return np.full(len(classes), 1 / len(classes))
    usage = f"--mix is even, sources, or the classes' rough shares, such as {classes[0]}=95,{classes[-1]}=5"
    shares = np.full(len(classes), math.nan)
    for name, text in mix.items() if isinstance(mix, Mapping) else _PAIR.findall(mix.strip(", ")):
        try:
            share = float(str(text).strip().removesuffix("%"))
        except ValueError:
            share = math.nan
        if not 0 <= share < 1e12:
            raise FdgError(f"{usage}, and '{text or name}' is no share.")
        if shares[output := find_class(name.strip(), classes)] >= 0:
            raise FdgError(f"--mix names {classes[output]} twice.")
        shares[output] = share
    if not np.nansum(shares):
        raise FdgError(f"{usage}. Some class needs a share above 0.")
    return np.asarray(np.nan_to_num(shares) / np.nansum(shares))


def measured_mix(stated: Shares, predicted: Ints, labels: Ints) -> Shares:
    """The mean of the posterior. A class that is stated to be absent stays so, unless a label shows it."""
    from scipy.special import gammaln, softmax

    if not len(labels):  # Only labels can show whether the run's predictions are to be believed.
        return stated
    counts, guessed = (np.bincount(classes, minlength=len(stated)) for classes in (labels, predicted))
    is_present = (stated > 0) | (counts > 0)
    centres = np.stack([stated + 1e-3, guessed + 0.5, stated + 1e-3])[:, is_present]
    priors = np.array([[_FIRM], [_FIRM], [_VAGUE]]) * centres / centres.mean(axis=1, keepdims=True)
    posteriors = priors + counts[is_present]
    evidence = gammaln(priors.sum(axis=1)) - gammaln(posteriors.sum(axis=1))
    evidence += (gammaln(posteriors) - gammaln(priors)).sum(axis=1)
    shares = np.zeros(len(stated))
    shares[is_present] = softmax(evidence) @ (posteriors / posteriors.sum(axis=1, keepdims=True))
    return shares
