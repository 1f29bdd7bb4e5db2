"""Generates prompts of a given length in tokens, without the model's tokenizer."""

import random
import re
from dataclasses import dataclass

# Each word is one token in nearly every tokenizer.
VOCABULARY = """time year way day man world life hand part child eye place work week case point
group fact home water room book word house side kind head power game line end law car city name team
idea body back face level door art war party result change reason girl air force foot boy age road
tree river stone light night song bird fire"""
WORDS = VOCABULARY.split()
# Makes a long answer likely from a server that does not support `ignore_eos`.
ENDING = ("Write", "a", "very", "long", "story", "with", "these", "words")
DISTINCT_WORDS = 8
MAX_TOKENS = 1_000_000
TOO_LONG = re.compile(
    r"context|too (long|large)|max_model_len|(max\w*|most|less than)\D{0,30}\d+ tokens", re.IGNORECASE
)
# Matches the limit in the errors of the built-in engine, vLLM, SGLang and llama-server.
STATED_LIMIT = re.compile(r"(?:context|cache holds|model reads|batch size:)[^\d.,]{0,20}(\d+)", re.IGNORECASE)


@dataclass
class PromptGenerator:
    tokens_per_word: float = 1
    added_tokens: float = 0  # By the chat template.
    context_tokens: int = MAX_TOKENS  # Lowered by `learn_limit`.

    def text(self, tokens: int) -> str:
        """Returns a prompt that begins with random words, so that it never hits a prefix cache."""
        count = max(1, round((tokens - self.added_tokens) / self.tokens_per_word))
        opening = random.choices(WORDS, k=DISTINCT_WORDS)
        words = (opening + WORDS * (count // len(WORDS) + 1))[:count]
        if count >= DISTINCT_WORDS + len(ENDING):
            words[-len(ENDING) :] = ENDING
        return " ".join(words)

    def fit_to_context(self, prompt_tokens: int, output_tokens: int) -> tuple[int, int]:
        """Shrinks a request to fit the context: first the prompt, down to half of it, then the output."""
        # Leave a margin, since the prompt's length is only an estimate.
        limit = max(2, int(self.context_tokens * 0.97))
        prompt_tokens = min(prompt_tokens, max(limit - output_tokens, limit // 2))
        return prompt_tokens, min(output_tokens, limit - prompt_tokens)

    def learn_limit(self, refusal: str, tokens: int) -> bool:
        """If the error says that `tokens` was too long, lowers the context limit and returns True."""
        if not TOO_LONG.search(refusal) or tokens < 16:
            return False
        stated = STATED_LIMIT.search(refusal)
        limit = int(stated[1]) if stated and 16 <= int(stated[1]) <= tokens else tokens * 3 // 4
        self.context_tokens = min(self.context_tokens, limit)
        return True
