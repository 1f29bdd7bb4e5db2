import pytest

from serving.api.requests import CompletionRequest
from serving.engine.scheduler import Generation
from serving.engine.text import TextStream


@pytest.fixture
def generation():
    def make(prompt, max_new_tokens=8, deliver=lambda piece: None, **parameters):
        request = CompletionRequest(model="m", prompt="", **{"temperature": 0} | parameters)
        text = TextStream(lambda tokens: "".join(map(chr, tokens)), [], request.stop)
        return Generation(request, list(prompt), max_new_tokens, text, deliver)

    return make
