"""What a fine-tuning is asked to do. With the model, the text and the teacher, it fixes every bit of the result."""

import math
from dataclasses import dataclass

from ...sparse_ops import BadInput
from ...sparse_ops.general.optimisers import LAMB, AdamW
from ...sparse_ops.general.randomness import check_probability

OPTIMIZERS = {"adamw": AdamW, "lamb": LAMB}


@dataclass(frozen=True)
class Settings:
    steps: int = 100
    seed: int = 0  # of the order of the text, and of dropout
    optimizer: str = "adamw"
    learning_rate: float = 2e-4  # at its peak, as a fraction of each factor's root mean square
    batch: int = 1
    context: int = 256  # tokens in a sequence
    clip: float = 1.0  # the largest norm of a gradient
    dropout: float = 0.0  # of attention's probabilities

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "context"):
            if type(getattr(self, name)) is not int or getattr(self, name) < 1:
                raise BadInput(f"{name} is {getattr(self, name)}; it must be a whole number, 1 or more")
        for name in ("learning_rate", "clip"):
            if not 0 < getattr(self, name) < math.inf:
                raise BadInput(f"{name} is {getattr(self, name)}; it must be finite, and above 0")
        if self.optimizer not in OPTIMIZERS:
            raise BadInput(f"the optimizer is '{self.optimizer}'; it must be {' or '.join(OPTIMIZERS)}")
        check_probability(self.dropout)

    def rate(self, step: int) -> float:
        """It rises in a line over the first tenth of the steps, and then falls in one. `step` counts from 0."""
        rising = max(1, self.steps // 10)
        return self.learning_rate * min((step + 1) / rising, (self.steps - step) / (self.steps - rising + 1))
