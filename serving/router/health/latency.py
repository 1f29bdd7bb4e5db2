"""What a router has learnt of a fleet's answers: how long they run, and how fast they come."""

from serving.router.request import Request

# The weight of the past, at each new answer.
MEMORY = 0.98
# For a fleet that has yet to answer: a large model on a CPU.
ASSUMED_WRITE_S = 0.2
ASSUMED_READ_S = 0.01
ASSUMED_TOKENS = 100
# No device reads a token more slowly than this share of writing one.
DEAREST_READ = 0.25
# However short its answers have been, one that sets no limit may run to this many tokens.
LONG_ANSWER_TOKENS = 500
# Engines read a long prompt in parts, and their streams move in between.
PROMPT_TOKENS_A_STEP = 4096


class DecayingRatio:
    """Of two sums, in which the past fades."""

    __slots__ = ("_above", "_below", "value")

    def __init__(self, assumed: float) -> None:
        self.value = assumed
        self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * MEMORY + above
        self._below = self._below * MEMORY + below
        self.value = self._above / self._below


class LatencyEstimator:
    """A whole answer's time is put down to its reading and to its writing alike, so neither is underrated."""

    def __init__(self) -> None:
        self._read_s = DecayingRatio(ASSUMED_READ_S)
        self._write_s = DecayingRatio(ASSUMED_WRITE_S)
        self._unlimited_tokens = DecayingRatio(ASSUMED_TOKENS)
        # Many clients set a limit that their answers never come near.
        self._share_of_limit = DecayingRatio(1)
        self._longest_tokens = ASSUMED_TOKENS
        self._longest_prompt = 0

    def learn_prompt(self, request: Request) -> None:
        self._longest_prompt = max(self._longest_prompt, request.prompt_tokens)

    def learn_reading(self, request: Request, seconds: float) -> None:
        self._read_s.add(seconds, request.prompt_tokens)

    def learn(self, request: Request, written_tokens: int, seconds: float) -> None:
        if written_tokens:
            self._write_s.add(seconds, written_tokens)
        if not request.stream:
            dearest_s = request.prompt_tokens * DEAREST_READ * self._write_s.value
            self._read_s.add(min(seconds, dearest_s) if written_tokens else seconds, request.prompt_tokens)
        self._longest_tokens = max(self._longest_tokens, written_tokens, LONG_ANSWER_TOKENS)
        if request.max_tokens:
            self._share_of_limit.add(min(1, written_tokens / request.max_tokens), 1)
        elif request.max_tokens is None:
            self._unlimited_tokens.add(written_tokens, 1)

    def likely_tokens(self, request: Request) -> int:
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

    def reading_s(self, request: Request) -> float:
        return request.prompt_tokens * self._read_s.value

    def answer_s(self, request: Request, tokens: int) -> float:
        return self.reading_s(request) + tokens * self._write_s.value

    @property
    def interruption_s(self) -> float:
        """How long a stream may stand still while its replica reads another request's prompt."""
        return min(self._longest_prompt, PROMPT_TOKENS_A_STEP) * self._read_s.value
