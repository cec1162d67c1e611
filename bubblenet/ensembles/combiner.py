"""The combination of member probabilities into ensemble probabilities.

It is implemented in torch, so that an ONNX export contains the same operations.
"""

from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from bubblenet.metrics.labelled_predictions import Array
from bubblenet.metrics.scores import Probabilities

PROBABILITY_FLOOR = 1e-7  # Probabilities are clamped to this before taking a logarithm.
VOTE_TIEBREAK_WEIGHT = 0.01  # The weight of the mean probability in a vote.


class CombinationRule(BaseModel):
    """A weighted combination of the members' predictions.

    Attributes:
        kind: `mean` combines probabilities, `vote` one-hot labels, and `linear` log-probabilities.
        weights: A weight for each member.
        biases: For `linear`, a bias for each class.
    """

    kind: Literal["mean", "vote", "linear"]
    weights: list[float]
    biases: list[float] = []

    @classmethod
    def from_weights(cls, kind: Literal["mean", "vote"], weights: Array) -> Self:
        """Create a rule with normalised `weights`. All-zero weights become uniform."""
        if not weights.any():
            weights = np.ones(len(weights))
        return cls(kind=kind, weights=(weights / weights.sum()).tolist())

    def apply(self, probabilities: Tensor) -> Tensor:
        """Combine `probabilities` of shape (members, images, classes) over the members."""
        weights = probabilities.new_tensor(self.weights)[:, None, None]
        if self.kind == "linear":
            logits = (weights * probabilities.clamp_min(PROBABILITY_FLOOR).log()).sum(0)
            return (logits + probabilities.new_tensor(self.biases)).softmax(1)
        if self.kind == "vote":
            classes = torch.arange(probabilities.shape[2], device=probabilities.device)
            votes = (probabilities.argmax(2, keepdim=True) == classes).to(probabilities.dtype)
            tiebreak = VOTE_TIEBREAK_WEIGHT * probabilities
            probabilities = (1 - VOTE_TIEBREAK_WEIGHT) * votes + tiebreak
        return (weights * probabilities).sum(0)


class Combiner(BaseModel):
    """The mean of one or more combination rules, followed by temperature scaling.

    Attributes:
        rules: The rules to average.
        temperature: The divisor of the mean's log-probabilities.
        threshold: For two classes, the decision threshold on the second class's probability.
        positive_class: For two classes, the positive class. Earlier versions did not store it.
    """

    rules: list[CombinationRule]
    temperature: float = 1.0
    threshold: float = 0.5
    positive_class: str | None = None

    @property
    def member_weights(self) -> Array:
        """Each member's weight, summed over the rules and normalised."""
        weights = np.sum([rule.weights for rule in self.rules], axis=0)
        return weights / weights.sum()

    def apply(self, probabilities: Tensor) -> Tensor:
        """Combine and calibrate `probabilities` of shape (members, images, classes)."""
        mean = torch.stack([rule.apply(probabilities) for rule in self.rules]).mean(0)
        return apply_temperature(mean, self.temperature)

    def predict(self, probabilities: Probabilities) -> Probabilities:
        """Call `apply` on a numpy array."""
        return self.apply(torch.from_numpy(probabilities)).numpy()

    def with_members(self, indices: NDArray[np.intp]) -> Self:
        """Return a copy for the members at `indices`. All other members must have weight 0."""
        rules = [
            rule.model_copy(update={"weights": [rule.weights[index] for index in indices]})
            for rule in self.rules
        ]
        return self.model_copy(update={"rules": rules})


def apply_temperature(probabilities: Tensor, temperature: float) -> Tensor:
    """Divide the log-probabilities by `temperature`, and renormalise."""
    return (probabilities.clamp_min(PROBABILITY_FLOOR).log() / temperature).softmax(1)
