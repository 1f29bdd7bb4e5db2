"""How long one replica takes over a request, alone and in company."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fleetops.sizing.traffic.trace import Floats

Tokens = TypeVar("Tokens", float, Floats)


@dataclass(frozen=True)
class Pace:
    # With the replica to itself, a request takes the first, and the others for each of its tokens.
    fixed_s: float
    prompt_token_s: float
    output_token_s: float
    # The request that it was measured with, which stands in where traffic has no token counts.
    prompt_tokens: float
    output_tokens: float
    # Requests on the replica, and how many times as long each then takes. It begins with (1, 1), and rises.
    slowdown: tuple[tuple[float, float], ...] = ((1, 1),)
    # Recommended.
    slots: int | None = None
    # What was assumed and not measured, in sentences for whoever reads the advice.
    assumptions: tuple[str, ...] = ()

    @property
    def usual_s(self) -> float:
        return self.alone_s(self.prompt_tokens, self.output_tokens)

    def alone_s(self, prompt_tokens: Tokens, output_tokens: Tokens) -> Tokens:
        return self.fixed_s + self.prompt_token_s * prompt_tokens + self.output_token_s * output_tokens

    def slowdown_at(self, company: Floats) -> Floats:
        """Past the last point, the line through the last two goes on."""
        known, factors = np.array(self.slowdown, dtype=float).T
        slope = (factors[-1] - factors[-2]) / (known[-1] - known[-2]) if len(known) > 1 else 0
        return np.asarray(np.interp(company, known, factors) + slope * np.maximum(0, company - known[-1]))
