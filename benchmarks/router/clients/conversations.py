"""Requests that share prefixes: those of made-up agents, and those of the Mooncake trace."""

import json
import random
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from benchmarks.router.clients.calls import Request
from benchmarks.router.upstreams.text import CHARACTERS_PER_TOKEN, answer_to, prompt_of, tokens_in

SYSTEM_TOKENS = 2000
TASK_TOKENS, TOOL_RESULT_TOKENS, ANSWER_TOKENS = (500, 3000), (200, 1000), (50, 250)
MOONCAKE_BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Turn(Request):
    conversation: int = 0
    messages: list[dict[str, str]] = field(default_factory=list)

    @property
    def prompt(self) -> str:
        return "".join(message["content"] for message in self.messages)

    def body(self) -> dict[str, object]:
        return super().body() | ({"messages": self.messages} if self.is_chat else {})

    def headers(self) -> dict[str, str]:
        """For the routers that must be told a request's conversation."""
        return {"X-Session-ID": f"conversation-{self.conversation}"}


def agents(how_many: int, turns: int, chance: random.Random) -> list[list[Turn]]:
    """All share a system prompt. Each turn repeats the last, with its answer and the result of a tool."""
    serials = count()

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": prompt_of(next(serials), tokens)}

    system = message("system", SYSTEM_TOKENS)
    conversations: list[list[Turn]] = [[] for _ in range(how_many)]
    for number, conversation in enumerate(conversations):
        messages = [system, message("user", chance.randint(*TASK_TOKENS))]
        for _ in range(turns):
            prompt, tokens = "".join(each["content"] for each in messages), chance.randint(*ANSWER_TOKENS)
            conversation.append(Turn(0, 0, tokens_in(prompt), tokens, conversation=number, messages=messages))
            answer = {"role": "assistant", "content": answer_to(prompt, tokens)}
            messages = [*messages, answer, message("user", chance.randint(*TOOL_RESULT_TOKENS))]
    return conversations


def mooncake(path: Path, duration_s: float, compression: float) -> list[Turn]:
    """Returns the trace's first requests, with the same text wherever it has the same hash of a block."""
    turns = []
    for serial, row in enumerate(map(json.loads, path.read_text().splitlines())):
        if (arrival_s := row["timestamp"] / 1000) > duration_s:
            break
        blocks, tokens = row["hash_ids"], row["input_length"]
        text = "".join(prompt_of(block, MOONCAKE_BLOCK_TOKENS) for block in blocks)
        turn = Turn(
            serial,
            arrival_s / compression,
            tokens,
            max(1, row["output_length"]),
            # The trace has no messages, only a prompt's blocks.
            is_chat=False,
            # Nor does it name conversations. All share their first block, so the second tells them apart.
            conversation=blocks[:2][-1],
            messages=[{"content": text[: tokens * CHARACTERS_PER_TOKEN]}],
        )
        turns.append(turn)
    return turns
