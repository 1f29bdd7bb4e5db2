"""Requests that use only a replica's tokenizer, and not its model."""

from msgspec import Raw

from serving.api.dialects import embeddings
from serving.api.dialects.base import Request, WholeAnswer
from serving.api.parsing import Usage


class TokenizerRequest(Request):
    runs_model = False

    def read_fields(self, fields: dict[str, Raw], prompt: bytes) -> None:
        self.prompt_tokens = self.sequences = 1


def read_answer(request: Request, content: bytes) -> WholeAnswer:
    return WholeAnswer(embeddings.read_answer(request, content).content, Usage(0, 0))
