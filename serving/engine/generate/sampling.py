"""From a step's logits to its tokens."""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from serving.engine.generate.generation import Generation, Token

# Below this, dividing by the temperature can overflow, and the choice is greedy in any case.
GREEDY_TEMPERATURE = 1e-5
HEAT = 256
# Nearly every nucleus lies among this many tokens, which spares sorting the whole vocabulary.
USUAL_NUCLEUS = 512


def choose(logits: Tensor, generations: Sequence[Generation]) -> list[Token | None]:
    """None where the model gave no numbers to choose by."""
    logits = logits.float()
    reporting = [row for row, each in enumerate(generations) if each.request.alternatives is not None]
    logprobs = dict(zip(reporting, logits[reporting].log_softmax(1), strict=True)) if reporting else {}
    for row, generation in enumerate(generations):
        if generation.request.adjusts_logits:
            _adjust(logits[row], generation)
    # numpy's is vectorized on a CPU, and torch's is not. In both, a NaN is the greatest.
    chosen = torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)
    sound = list(map(math.isfinite, logits.gather(1, chosen[:, None]).flatten().tolist()))
    drawing = [
        row
        for row, each in enumerate(generations)
        if sound[row] and each.request.temperature >= GREEDY_TEMPERATURE
    ]
    if drawing:
        chosen[drawing] = _draw(logits[drawing], [generations[row] for row in drawing])
    tokens: list[Token | None] = [
        Token(id) if ok else None for id, ok in zip(chosen.tolist(), sound, strict=True)
    ]
    for row in (row for row in reporting if sound[row]):
        tokens[row] = _reported(int(chosen[row]), logprobs[row], generations[row].request.alternatives or 0)
    return tokens


def _adjust(logits: Tensor, generation: Generation) -> None:
    request, device = generation.request, logits.device
    if request.logit_bias:
        biases = torch.tensor(list(request.logit_bias.values()), device=device)
        logits[list(map(int, request.logit_bias))] += biases
    if request.repetition_penalty != 1:
        seen = torch.from_numpy(numpy.unique(generation.tokens)).to(device)
        scores = logits[seen]
        logits[seen] = scores * request.repetition_penalty ** -scores.sign()
    if generation.written and (request.presence_penalty or request.frequency_penalty):
        written, counts = map(torch.from_numpy, numpy.unique(generation.new_tokens, return_counts=True))
        logits[written.to(device)] -= (counts * request.frequency_penalty + request.presence_penalty).to(
            device
        )


def _draw(logits: Tensor, generations: list[Generation]) -> Tensor:
    """A race between heats of tokens, then one within the winner.

    Another batch rounds a little differently. That seldom changes a race's winner, but would often move a
    point on the cumulative distribution to another of the many unlikely tokens.
    """
    requests, vocabulary = [each.request for each in generations], logits.shape[1]
    settings = [[each.temperature, each.top_p, each.min_p] for each in requests]
    temperature, top_p, min_p = torch.tensor(settings, device=logits.device).split(1, dim=1)
    chances = logits.div_(temperature).softmax(1)
    if narrowed := [
        row for row, each in enumerate(requests) if each.top_k > 0 or each.top_p < 1 or each.min_p
    ]:
        top_k = [min(requests[row].top_k, vocabulary) for row in narrowed]
        some = chances[narrowed]
        least = torch.maximum(_least_kept(some, top_k, top_p[narrowed]), min_p[narrowed] * some.amax(1, True))
        chances[narrowed] = some.masked_fill_(some < least, 0)
    heats = pad(chances, (0, -vocabulary % HEAT)).unflatten(1, (-1, HEAT))
    times = numpy.stack([each.random.standard_exponential(heats.shape[1] + HEAT) for each in generations])
    of_heats, of_tokens = torch.from_numpy(times).to(chances).split([heats.shape[1], HEAT], dim=1)
    heat = (heats.sum(2) / of_heats).argmax(1)
    within: Tensor = (heats[torch.arange(len(heat), device=heat.device), heat] / of_tokens).argmax(1)
    return within.add(heat, alpha=HEAT)


def _least_kept(chances: Tensor, top_k: list[int], top_p: Tensor) -> Tensor:
    """The smallest chance among the `top_k` likeliest that is needed to reach `top_p` of theirs."""
    vocabulary = chances.shape[1]
    counts = torch.tensor([k if k > 0 else vocabulary for k in top_k], device=chances.device)[:, None]
    width = min(vocabulary, max(USUAL_NUCLEUS, *top_k))
    while True:
        ranked = chances.topk(width).values
        sums = ranked.cumsum(1)
        wanted = top_p * torch.where(counts <= width, sums.gather(1, counts.clamp(max=width) - 1), 1)
        last = torch.where(top_p < 1, (sums < wanted).sum(1, keepdim=True), vocabulary).minimum(counts - 1)
        keeps_all = last == vocabulary - 1
        if width == vocabulary or bool(((last < width) | keeps_all).all()):
            return ranked.gather(1, last.clamp(max=width - 1)).masked_fill_(keeps_all, 0)
        width = min(vocabulary, width * 8)


def _reported(token: int, logprobs: Tensor, alternatives: int) -> Token:
    # OpenAI's figure for what cannot occur. JSON has no infinity.
    logprobs = logprobs.clamp(min=-9999)
    likeliest = logprobs.topk(min(alternatives, len(logprobs)))
    others = map(Token, likeliest.indices.tolist(), likeliest.values.tolist())
    return Token(token, float(logprobs[token]), tuple(others))
