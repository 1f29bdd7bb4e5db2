import json
import random

import pytest

from serving.api.endpoints import COMPLETIONS
from serving.api.errors import ApiError
from serving.api.request_body import MAX_DEPTH, StructureChecker, split_body


def is_refused(content, chance):
    checker, at = StructureChecker(), 0
    try:
        while at < len(content):
            checker.feed(content[at : (at := at + chance.randint(1, 9))])
    except ApiError:
        return True
    return False


@pytest.mark.parametrize("depth", [MAX_DEPTH, MAX_DEPTH + 1])
def test_depth_is_exact_whatever_strings_hold_and_however_the_body_is_split(depth):
    chance = random.Random(depth)
    for _ in range(20):
        value = 0
        for _ in range(depth):
            text = "".join(chance.choices('[]{}"\\n', k=chance.randint(0, 6)))
            value = chance.choice([[text, value], {text: value}])
        assert is_refused(json.dumps(value).encode(), chance) == (depth > MAX_DEPTH)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (b'"\\ud83d"', "JSON object"),
        (b'"\xe9"', "can't decode byte 0xe9"),
        (b"[]", "not empty"),
        (b"1", "string"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(prompt, cause):
    with pytest.raises(ApiError, match=cause):
        split_body(COMPLETIONS.prompt, b'{"model": "m", "prompt": %s}' % prompt)
