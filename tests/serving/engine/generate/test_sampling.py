from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from serving.engine.generate.generation import Token
from serving.engine.generate.sampling import sample
from tests.support.engine import generation

DRAWS = 3000


def logits_of(vocabulary, spread):
    return torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0)) * spread


def draws(logits, count=DRAWS, **parameters):
    drawing = generation([1], seed=0, **parameters)
    return [token.id for token in sample(logits.repeat(count, 1), [drawing] * count)]


@pytest.mark.parametrize(
    ("parameters", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 10**6}, []),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_k": 8, "top_p": 0.8}, [TopKLogitsWarper(8), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_that_transformers_gives_them(parameters, warpers):
    logits = logits_of(700, spread=3)
    scores = logits / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    probs, counts = scores.softmax(1)[0], Counter(draws(logits, temperature=0.8, **parameters))
    shares = torch.tensor([counts[token] / DRAWS for token in range(700)])
    assert not shares[probs == 0].any()
    assert (shares - probs).abs().max() < 0.03


def test_a_nucleus_of_thousands_of_tokens_is_kept_whole():
    logits = logits_of(6000, spread=0.3)
    kept = TopPLogitsWarper(0.9)(None, logits)[0].isfinite()
    ranks = logits[0].argsort(descending=True).argsort()[draws(logits, 500, temperature=1, top_p=0.9)]
    assert kept.sum() - 200 < ranks.max() <= kept.sum()


def test_the_narrowest_top_p_is_greedy():
    logits = logits_of(700, spread=1)
    assert set(draws(logits, 50, temperature=2, top_p=0)) == {int(logits.argmax())}


def test_a_seed_survives_the_rounding_of_another_batch():
    logits = logits_of(50_000, spread=2)
    rounded = logits + torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)) * 1e-4
    assert draws(logits, 200, temperature=1) == draws(rounded, 200, temperature=1)


def test_penalties_and_biases_shift_the_logits_as_specified():
    logits = logits_of(8, spread=1)
    options = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    penalized = generation([0, 1], logprobs=0, logit_bias={"7": 30}, **options)
    for token in (2, 2, 3):
        penalized.accept(Token(token))
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([penalized.tokens]), logits)
    expected += torch.tensor([0, 0, -1.25, -0.75, 0, 0, 0, 30])
    [token] = sample(adjusted := logits.clone(), [penalized])
    torch.testing.assert_close(adjusted, expected)
    assert token == Token(7, pytest.approx(float(logits.log_softmax(1)[0, 7])))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_a_number_gets_no_token_and_spoils_no_other(temperature):
    logits = torch.tensor([[0, torch.nan], [0, 50]])
    assert sample(logits, [generation([1], temperature=temperature) for _ in logits]) == [None, Token(1)]
