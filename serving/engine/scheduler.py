"""Which tokens of which requests the next step computes."""

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from serving.api.errors import ApiError
from serving.api.requests import GenerationRequest
from serving.engine.text import TextStream

# A longer prompt is read over several steps, so that running streams keep moving.
PROMPT_TOKENS_PER_STEP = 256


@dataclass(frozen=True)
class Piece:
    text: str
    finish_reason: str | None


@dataclass(eq=False)
class Generation:
    request: GenerationRequest
    tokens: list[int]
    max_new_tokens: int
    text: TextStream
    deliver: Callable[[Piece | ApiError], None]
    prompt_length: int = field(init=False)
    computed: int = 0
    # Set by the last token, by an error, or from the server's thread when the client leaves.
    over: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def accept(self, token: int, end_tokens: Container[int | None]) -> None:
        self.tokens.append(token)
        ends = token in end_tokens and not self.request.ignore_eos
        text = "" if ends else self.text.add(token)
        finish_reason = None
        if ends or self.text.stopped or len(self.new_tokens) == self.max_new_tokens:
            text += self.text.finish()
            finish_reason = "stop" if ends or self.text.stopped else "length"
            self.over = True
        if text or finish_reason:
            self.deliver(Piece(text, finish_reason))

    def fail(self, error: ApiError) -> None:
        self.over = True
        self.deliver(error)


@dataclass(frozen=True)
class Span:
    """The tokens of one generation that a step computes."""

    generation: Generation
    start: int
    end: int

    @property
    def yields_token(self) -> bool:
        return self.end == len(self.generation.tokens)


class Scheduler:
    """Requests join and leave the batch at every step."""

    def __init__(self, slots: int) -> None:
        self.waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._slots = slots

    def next_step(self) -> list[Span]:
        self._running = [generation for generation in self._running if not generation.over]
        while self.waiting and len(self._running) < self._slots:
            if not (generation := self.waiting.popleft()).over:
                self._running.append(generation)
        spans = []
        budget = PROMPT_TOKENS_PER_STEP
        for generation in self._running:
            count = len(generation.tokens) - generation.computed
            if generation.computed < generation.prompt_length:
                count = min(count, budget)
                budget -= count
            if count:
                spans.append(Span(generation, generation.computed, generation.computed + count))
                generation.computed += count
        return spans
