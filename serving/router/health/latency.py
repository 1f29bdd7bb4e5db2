"""What a router has learnt of a fleet's answers: how long they run, and how fast they come."""

from serving.api.dialects.base import Request

# The weight of the past, at each new answer.
DECAY = 0.98
# For a fleet that has yet to answer: a large model on a CPU.
ASSUMED_DECODE_S = 0.2
ASSUMED_PREFILL_S = 0.01
ASSUMED_TOKENS = 100
# No device reads a token more slowly than this share of writing one.
MAX_PREFILL_COST = 0.25
# However short its answers have been, one that sets no limit may run to this many tokens.
LONG_ANSWER_TOKENS = 500
# Engines read a long prompt in parts, and their streams move in between.
PREFILL_CHUNK_TOKENS = 4096


class DecayingRatio:
    """Of two sums, in which the past fades."""

    def __init__(self, assumed: float) -> None:
        self.value = assumed
        self._numerator = self._denominator = 0.0

    def add(self, numerator: float, denominator: float) -> None:
        self._numerator = self._numerator * DECAY + numerator
        self._denominator = self._denominator * DECAY + denominator
        self.value = self._numerator / self._denominator


class LatencyEstimator:
    """A whole answer's time is put down to its reading and to its writing alike, so neither is underrated."""

    def __init__(self) -> None:
        self._prefill_s = DecayingRatio(ASSUMED_PREFILL_S)
        self._decode_s = DecayingRatio(ASSUMED_DECODE_S)
        self._unlimited_tokens = DecayingRatio(ASSUMED_TOKENS)
        # Many clients set a limit that their answers never come near.
        self._share_of_limit = DecayingRatio(1)
        self._longest_tokens = ASSUMED_TOKENS
        self._longest_prompt = 0

    def add_prompt(self, request: Request) -> None:
        self._longest_prompt = max(self._longest_prompt, request.prompt_tokens)

    def add_prefill(self, request: Request, seconds: float) -> None:
        self._prefill_s.add(seconds, request.prompt_tokens)

    def add_answer(self, request: Request, written_tokens: int, seconds: float) -> None:
        if written_tokens:
            self._decode_s.add(seconds, written_tokens)
        if not request.stream:
            max_prefill_s = request.prompt_tokens * MAX_PREFILL_COST * self._decode_s.value
            self._prefill_s.add(
                min(seconds, max_prefill_s) if written_tokens else seconds, request.prompt_tokens
            )
        self._longest_tokens = max(self._longest_tokens, written_tokens, LONG_ANSWER_TOKENS)
        if request.max_tokens:
            self._share_of_limit.add(min(1, written_tokens / request.max_tokens), 1)
        elif request.max_tokens is None:
            self._unlimited_tokens.add(written_tokens, 1)

    def expected_tokens(self, request: Request) -> int:
        if request.max_tokens is None:
            return round(self._unlimited_tokens.value)
        return round(request.max_tokens * self._share_of_limit.value)

    def long_tokens(self, request: Request) -> int:
        """As long as any answer so far, if the request allows it."""
        return (
            self._longest_tokens
            if request.max_tokens is None
            else min(request.max_tokens, self._longest_tokens)
        )

    def prefill_s(self, request: Request) -> float:
        return request.prompt_tokens * self._prefill_s.value

    def answer_s(self, request: Request, tokens: int) -> float:
        return self.prefill_s(request) + tokens * self._decode_s.value

    @property
    def interruption_s(self) -> float:
        """How long a stream may stand still while its replica reads another request's prompt."""
        return min(self._longest_prompt, PREFILL_CHUNK_TOKENS) * self._prefill_s.value
