"""Prompts of a given length, for a model whose tokenizer is not at hand."""

import random
import re
from dataclasses import dataclass

# Nearly every tokenizer has one token for each.
VOCABULARY = """time year way day man world life hand part child eye place work week case point
group fact home water room book word house side kind head power game line end law car city name team
idea body back face level door art war party result change reason girl air force foot boy age road
tree river stone light night song bird fire"""
WORDS = VOCABULARY.split()
# So that a server which ignores `ignore_eos` is still likely to write enough.
ENDING = ("Write", "a", "very", "long", "story", "with", "these", "words")
DISTINCT_WORDS = 8
MAX_TOKENS = 1_000_000
TOO_LONG = re.compile(
    r"context|too (long|large)|max_model_len|(max\w*|most|less than)\D{0,30}\d+ tokens", re.IGNORECASE
)
# As the built-in engine, vLLM, SGLang and llama-server state it.
STATED_LIMIT = re.compile(r"(?:context|cache holds|model reads|batch size:)[^\d.,]{0,20}(\d+)", re.IGNORECASE)


@dataclass
class PromptGenerator:
    tokens_per_word: float = 1
    # What a chat template adds.
    added_tokens: float = 0
    # Learned from refusals.
    context_tokens: int = MAX_TOKENS

    def text(self, tokens: int) -> str:
        """No two begin alike, also from run to run, so that a prefix cache has nothing to offer."""
        count = max(1, round((tokens - self.added_tokens) / self.tokens_per_word))
        opening = random.choices(WORDS, k=DISTINCT_WORDS)
        words = (opening + WORDS * (count // len(WORDS) + 1))[:count]
        if count >= DISTINCT_WORDS + len(ENDING):
            words[-len(ENDING) :] = ENDING
        return " ".join(words)

    def fit_to_context(self, prompt_tokens: int, output_tokens: int) -> tuple[int, int]:
        """Cuts the prompt first, down to half of the context."""
        # The prompt's length is only an estimate.
        limit = max(2, int(self.context_tokens * 0.97))
        prompt_tokens = min(prompt_tokens, max(limit - output_tokens, limit // 2))
        return prompt_tokens, min(output_tokens, limit - prompt_tokens)

    def learn_limit(self, refusal: str, tokens: int) -> bool:
        """Whether a request of so many tokens was refused for its length, and will now be cut shorter."""
        if not TOO_LONG.search(refusal) or tokens < 16:
            return False
        stated = STATED_LIMIT.search(refusal)
        limit = int(stated[1]) if stated and 16 <= int(stated[1]) <= tokens else tokens * 3 // 4
        self.context_tokens = min(self.context_tokens, limit)
        return True
