import json
import random

import pytest

from serving.api.endpoints import CHAT, COMPLETIONS


def text(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def chat(*texts, layout=None, **fields):
    roles = ("system", *("user", "assistant") * len(texts))
    messages = [{"role": role, "content": each} for role, each in zip(roles, texts, strict=False)]
    body = json.dumps({"model": "chat", "messages": messages, **fields}, **layout or {})
    return CHAT.read_request(CHAT.prompt, body.encode())


def completion(prompt):
    return COMPLETIONS.read_request(COMPLETIONS.prompt, json.dumps({"model": "m", "prompt": prompt}).encode())


def matched_tokens(earlier, later):
    known = dict(earlier.prefixes)
    return max((tokens for checksum, tokens in later.prefixes if checksum in known), default=0)


@pytest.mark.parametrize("system_bytes", [600, 40_000, 3_000_000])
@pytest.mark.parametrize("layout", [{}, {"separators": (",", ":")}, {"sort_keys": True}])
def test_a_turn_matches_all_of_the_last_one_and_only_the_system_prompt_of_another(system_bytes, layout):
    system, question = text(system_bytes), text(200, 1)
    first, other = chat(system, question, layout=layout), chat(system, text(200, 2), layout=layout)
    second = chat(system, question, 'Use {"role": "assistant"}.' + text(5000), "Why?", layout=layout)
    assert matched_tokens(first, second) == pytest.approx(first.prompt_tokens, abs=2)
    assert matched_tokens(other, second) <= first.prompt_tokens - len(question) // 4


def test_a_match_misses_less_than_the_text_that_was_added():
    chance, whole = random.Random(0), text(400_000)
    for _ in range(200):
        size, added = int(2 ** chance.uniform(10, 17)), int(2 ** chance.uniform(0, 17))
        matched = 4 * matched_tokens(completion(whole[:size]), completion(whole[: size + added]))
        assert size - max(added, 512) - 8 <= matched <= size + 4


def test_tools_come_before_the_messages():
    tools, others = [{"name": text(4000, 1)}], [{"name": text(4000, 2)}]
    assert matched_tokens(chat("Hello", tools=tools), chat("Goodbye", tools=tools)) >= 1000
    assert matched_tokens(chat(text(4000), tools=tools), chat(text(4000), tools=others)) == 0


def test_a_short_prompt_has_no_checksums_and_the_longest_has_few():
    assert chat(text(400)).prefixes == ()
    request = chat("Be brief.", text(30_000_000))
    counts = [tokens for _, tokens in request.prefixes]
    assert len(counts) < 60
    assert counts == sorted(counts, reverse=True)
    assert counts[0] <= request.prompt_tokens
