"""Synthetic lengths that stand in for the paper's data sets."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Lognormal:
    """Lognormal lengths, redrawn above `longest`."""

    mu: float
    sigma: float
    longest: int

    def sample(self, count: int, seed: int = 0) -> list[int]:
        """`count` lengths. A longer draw from the same seed begins with the same ones."""
        generator = random.Random(seed)
        lengths: list[int] = []
        while len(lengths) < count:
            length = round(generator.lognormvariate(self.mu, self.sigma))
            if 1 <= length <= self.longest:
                lengths.append(length)
        return lengths


# The means are the paper's: 16,540, 34,724 and 9,066. The first also gives its idle shares. For the others,
# the spread and the longest length are assumptions.
DISTRIBUTIONS = {
    "longalign-like": Lognormal(9.5, 0.85, 65_536),
    "swe-smith-like": Lognormal(10.482, 0.5, 65_536),
    "aime-like": Lognormal(9.258, 0.6, 16_384),
}
