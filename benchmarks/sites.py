"""Measures `fit` and `adapt` with each site of each set hidden in turn, beside the best short script.

python -m benchmarks.sites skin.zip cracks.zip PACS/ --output results/sites.json

The script fits a ridge classifier on SigLIP's features at unit length. With a site's images, it removes the mean
feature of the site and that of the sources. With labels, it also adds those images at four times the weight.
Features and trials are stored in the workspace, so a second call takes a fraction of the first.
"""

from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from sklearn.linear_model import RidgeClassifier
from sklearn.utils.class_weight import compute_sample_weight

from fdg_kernels.definitions import Ints
from fdgcli.adapt.estimate import cross_validate, from_labels
from fdgcli.adapt.self_training import SelfTraining

from .suite import DataSet, Figures, HiddenSite, balanced, report, suite_options

_NONE = np.arange(0)


def script(site: HiddenSite, given: Ints | None = None, labelled: Ints = _NONE) -> Ints:
    """Its guesses for the site's images, or for those of them that it is `given`, of which some are `labelled`."""
    sources, here = site.data.siglip[site.source_rows], site.data.siglip[site.rows]
    if given is not None:
        sources, here = sources - sources.mean(axis=0), here[given] - here[given].mean(axis=0)
    weights = np.r_[compute_sample_weight("balanced", site.source_truths), np.full(len(labelled), 4)]
    truths = np.r_[site.source_truths, site.truths[given][labelled] if len(labelled) else _NONE]
    return RidgeClassifier(alpha=0.1).fit(np.r_[sources, here[labelled]], truths, weights).predict(here)


def adapted(site: HiddenSite, given: Ints, mix: np.ndarray, labelled: Ints = _NONE) -> Ints:
    training = SelfTraining.of(site.run, site.features[given])
    return training.fit(mix, site.labels_of(given[labelled])[given])(training.inputs).argmax(1).numpy()


def uneven_sites(truths: Ints, rng: np.random.Generator) -> Iterator[tuple[str, Ints]]:
    classes = rng.permutation(np.unique(truths))
    common, others = np.flatnonzero(truths == classes[0]), np.flatnonzero(truths != classes[0])
    yield "95 to 5", np.r_[common, rng.choice(others, max(1, round(len(common) / 19)), replace=False)]
    yield "half of the classes", np.flatnonzero(np.isin(truths, classes[: len(classes) // 2]))


def measure(site: HiddenSite, draws: int) -> Figures:
    outcome, truths, rng = site.outcome, site.truths, np.random.default_rng(0)
    everything, even = np.arange(len(truths)), np.full(site.class_count, 1 / site.class_count)
    low, high = outcome["interval"]
    yield "fit", outcome["target_balanced_accuracy"]
    yield "The script", balanced(truths, script(site))
    yield "fit's seconds", outcome["seconds"]
    yield "The sources cannot tell, %", 100 * bool(outcome["doubt"])
    yield "fit's range holds, %", 100 * (low <= outcome["target_accuracy"] <= high)
    yield "Its width", high - low
    yield "The script, with the site's images", balanced(truths, script(site, everything))

    def rough_mix(given: Ints) -> np.ndarray:
        shares = np.bincount(truths[given], minlength=site.class_count) * rng.uniform(0.5, 1.5, site.class_count)
        return shares / shares.sum()

    for _ in range(draws):
        yield "adapt --mix", balanced(truths, adapted(site, everything, rough_mix(everything)))
        for kind, given in uneven_sites(truths, rng):
            if kind == "95 to 5" and len(given) > 20:
                asked, others = np.split(rng.permutation(len(given)), [10])
                guesses = adapted(site, given, even, asked), site.logits[given].argmax(1).numpy()
                taught, untaught = (100 * np.mean((each == truths[given])[others]) for each in guesses)
                yield "Change of accuracy at 95 to 5: adapt, 10 labels", taught - untaught
            before = np.mean(site.logits[given].argmax(1).numpy() == truths[given])
            for name, guesses in (
                ("adapt --mix", adapted(site, given, rough_mix(given))),
                ("script", script(site, given)),
            ):
                yield f"Change of accuracy at {kind}: {name}", 100 * (np.mean(guesses == truths[given]) - before)
        for count in (count for count in (10, 40) if count < len(truths)):
            asked, others = np.split(rng.permutation(everything), [count])
            guesses = adapted(site, everything, even, asked)[others]
            yield f"adapt, {count} labels", balanced(truths[others], guesses)
            yield f"The script, {count} labels", balanced(truths[others], script(site, everything, asked)[others])
        if len(truths) <= 40:
            continue
        found = cross_validate(site.training, even, site.labels_of(asked), everything, asked)
        expected = from_labels(found, site.run.result.classes, [""] * len(asked))[0].expectation
        yield (
            "The interval from 40 labels holds, %",
            100 * (expected.low <= 100 * np.mean(guesses == truths[others]) <= expected.high),
        )
        yield "That interval's width", expected.high - expected.low


@click.command()
@suite_options
def main(sources: tuple[Path, ...], draws: int, output: Path | None, **options: object) -> None:
    """Prints balanced accuracies in percent, as means over each set's hidden sites."""

    def each_site(data: DataSet) -> Figures:
        for name in data.shards.domain_names:
            site = HiddenSite(data, name, **options)
            click.echo(f"{name}: {site.outcome['target_balanced_accuracy']:.1f}, by {site.outcome['winner']}", err=True)
            yield from measure(site, draws)

    report(sources, each_site, output)


if __name__ == "__main__":
    main()
