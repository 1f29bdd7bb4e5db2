"""The built-in engine's endpoints for embeddings and classification."""

import asyncio
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from numpy.typing import NDArray

from serving.api.endpoints import CLASSIFY, EMBEDDINGS, Endpoint
from serving.api.errors import ApiError
from serving.api.parameters import EmbeddingParameters, EncodingParameters, StrictParameters
from serving.api.responses import Json, item_list
from serving.engine.checkpoint import Checkpoint
from serving.engine.encode.batching import Job
from serving.engine.encode.encoder import Encoder
from serving.engine.encode.inputs import Inputs
from serving.protocol.messages import Task

# A smaller body is tokenized on the event loop, which is quicker than waking a thread.
QUICK_BYTES = 4096


class EncodingEndpoints:
    def __init__(self, checkpoint: Checkpoint, task: Task) -> None:
        self.served: Mapping[Endpoint, type[StrictParameters]] = (
            {EMBEDDINGS: EmbeddingParameters} if task == Task.EMBED else {CLASSIFY: EncodingParameters}
        )
        self.steps = Encoder(checkpoint, task)
        self.name = ""
        self._inputs = Inputs(checkpoint, self.steps)
        trial = self._inputs.encode(EncodingParameters(model="", input=["a"]))
        self._width = self.steps.forward(trial).shape[1]
        self._labels = (
            [] if task == Task.EMBED else [checkpoint.config.id2label[at] for at in range(self._width)]
        )

    async def answer(self, http: web.Request, request: EncodingParameters) -> Json:
        if getattr(request, "dimensions", None) not in (None, self._width):
            message = f"This model's embeddings have {self._width} 'dimensions', and cannot have others."
            raise ApiError(400, message, param="dimensions", code="unsupported_parameter")
        quick = (http.content_length or QUICK_BYTES) < QUICK_BYTES
        texts = (
            self._inputs.encode(request) if quick else await asyncio.to_thread(self._inputs.encode, request)
        )

        loop = asyncio.get_running_loop()
        ended: asyncio.Queue[ApiError | None] = asyncio.Queue()

        def deliver(error: ApiError | None) -> None:
            loop.call_soon_threadsafe(ended.put_nowait, error)

        self.steps.submit(job := Job(texts, deliver))
        try:
            if error := await ended.get():
                raise error
        finally:
            job.finished = True
        items = [self._item(request, job.results[place]) for place in range(len(texts))]
        return item_list(self.name, items, sum(map(len, texts)))

    def _item(self, request: EncodingParameters, result: NDArray[Any]) -> Json:
        if not isinstance(request, EmbeddingParameters):
            # vLLM's fields, plus `labels`, which gives the order of `probs`.
            label, labels = self._labels[result.argmax()], self._labels
            return {"label": label, "probs": result.tolist(), "num_classes": len(labels), "labels": labels}
        as_text = request.encoding_format == "base64"
        vector = b64encode(result.astype("<f4").tobytes()).decode() if as_text else result.tolist()
        return {"object": "embedding", "embedding": vector}
