"""How often `eval`'s 95% intervals hold the true value, and how long they take on 100,000 images.

python -m benchmarks.intervals
"""

import time

import numpy as np
from scipy.special import log_softmax
from scipy.stats import norm
from sklearn.metrics import average_precision_score, precision_score

from fdgcli.evaluate.metrics import metrics_of
from fdgcli.models.scoring import Predictions

DRAWS, MANY = 400, 100_000
# Positive patients, negative patients, images of each, and the distance between the classes in standard deviations.
SITES = ((6, 60, 1, 1), (15, 45, 1, 2), (15, 45, 8, 2), (5, 20, 10, 2), (30, 100, 1, 3.5), (100, 300, 4, 2))


def predictions(truths, logits):
    rows = np.arange(len(truths))
    return Predictions(rows, 0 * rows, truths, truths, log_softmax(logits.astype(np.float32), axis=1))


def coverage(rng, ill, well, each, distance):
    """A patient's images share 64% of their score's variance."""
    everyone = np.arange(4000 * (ill + well)) < 4000 * ill
    their_scores = rng.normal(size=len(everyone)) + distance * (everyone - 0.5)
    true = {
        "auc": norm.cdf(distance / 2**0.5),
        "average_precision": average_precision_score(everyone, their_scores),
        "sensitivity": norm.cdf(distance / 2),
        "specificity": norm.cdf(distance / 2),
        "precision": precision_score(everyone, their_scores > 0),
    }
    groups, held = np.arange(ill + well).repeat(each), dict.fromkeys(true, 0)
    truths = (groups < ill).astype(int)
    for _ in range(DRAWS):
        noise = 0.8 * rng.normal(size=ill + well)[groups] + 0.6 * rng.normal(size=len(groups))
        found = predictions(truths, np.outer(noise + distance * (truths - 0.5), [0, 1]))
        metrics = metrics_of(found, ("well", "ill"), groups)["class_metrics"]["ill"]
        for key, value in true.items():
            low, high = metrics[f"{key}_interval"]
            held[key] += low <= 100 * value <= high
    return ", ".join(f"{key} {100 * count / DRAWS:.1f}%" for key, count in held.items())


def main():
    rng = np.random.default_rng(0)
    for site in SITES:
        print("{} and {} patients, {} images each, distance {}:".format(*site), coverage(rng, *site))
    for count in (2, 60):
        truths = rng.integers(count, size=MANY)
        found = predictions(truths, rng.normal(size=(MANY, count)) + 2 * np.eye(count)[truths])
        started = time.process_time()
        metrics_of(found, tuple(map(str, range(count))), found.rows)
        print(f"{MANY:,} images of {count} classes: {time.process_time() - started:.2f} s of one core")


if __name__ == "__main__":
    main()
