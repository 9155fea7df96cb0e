"""From a network's outputs to its answers. `Predictor` runs this, and the exported file holds it."""

import torch
from torch import Tensor
from torch.nn import functional

from ..models.close_calls import lead_of_top_class
from ..models.embed import Embedding
from .abstention import DecisionRule

_LEAST_PROBABILITY = torch.finfo(torch.float32).eps


class Decisions:
    def __init__(self, temperature: float, rule: DecisionRule) -> None:
        self.temperature, self.statistics, self.operating_point = temperature, rule.statistics, rule.operating_point
        self.threshold = rule.cut.threshold if rule.cut else None
        self.novelty_threshold = float(rule.statistics.threshold) if rule.statistics else None

    def __call__(self, found: Embedding) -> dict[str, Tensor]:
        """`probabilities`, and those of `novelty`, `abstained` and `flagged` that it has a threshold for."""
        probabilities = (found.logits.cpu() / self.temperature).softmax(dim=1)
        outputs = {"probabilities": probabilities}
        if self.threshold is not None:
            outputs["abstained"] = probabilities.amax(dim=1) < self.threshold
        if self.statistics:
            outputs["novelty"] = self.statistics.novelty(found.features.cpu())
            is_far = outputs["novelty"] > self.statistics.threshold
            outputs["abstained"] = outputs["abstained"] | is_far if "abstained" in outputs else is_far
        if point := self.operating_point:
            outputs["flagged"] = probabilities[:, point.output] >= point.threshold
        return outputs

    def margins(self, found: Embedding) -> list[Tensor]:
        """How far each image lies from each boundary of these decisions."""
        margins, logits = lead_of_top_class(found), found.logits / self.temperature
        if self.threshold is not None:
            margins.append(_odds_above(logits, logits.argmax(dim=1), self.threshold))
        if self.statistics:
            margins.append(
                (self.statistics.novelty(found.features.cpu()) - self.statistics.threshold).to(logits.device)
            )
        if point := self.operating_point:
            margins.append(_odds_above(logits, torch.tensor([point.output], device=logits.device), point.threshold))
        return margins


def _odds_above(logits: Tensor, classes: Tensor, probability: float) -> Tensor:
    """In log odds, which go on moving where a probability has all but reached 0 or 1."""
    is_chosen = functional.one_hot(classes, logits.shape[1]).bool()
    log_odds = (logits * is_chosen).sum(dim=1) - logits.masked_fill(is_chosen, -torch.inf).logsumexp(dim=1)
    return log_odds - torch.tensor(min(probability, 1 - _LEAST_PROBABILITY), dtype=torch.float64).logit().item()
