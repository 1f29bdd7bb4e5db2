import secrets

import torch
from torch import Tensor

from serving.api.requests import GenerationRequest

# Below this, dividing by the temperature can overflow, and the choice is greedy in any case.
GREEDY_TEMPERATURE = 1e-5


class Sampler:
    """Each request has its own random numbers, so that a seed gives the same ones in any batch."""

    def __init__(self, request: GenerationRequest) -> None:
        self._request = request
        seed = secrets.randbits(63) if request.seed is None else request.seed
        self._generator = torch.Generator().manual_seed(seed)

    def choose(self, logits: Tensor, earlier: list[int]) -> int:
        request = self._request
        if earlier and (request.presence_penalty or request.frequency_penalty):
            counts = torch.bincount(torch.tensor(earlier), minlength=len(logits))
            logits = logits - counts * request.frequency_penalty - (counts > 0) * request.presence_penalty
        if request.temperature < GREEDY_TEMPERATURE:
            return int(logits.argmax())
        chances = (logits / request.temperature).softmax(dim=0)
        if request.top_p < 1:
            ranked, tokens = chances.sort(descending=True)
            kept = int((ranked.cumsum(dim=0) < request.top_p).sum()) + 1
            chances[tokens[kept:]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
