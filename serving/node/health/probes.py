"""Asking a replica whether it works."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from serving.api.request_body import CHAT_PATH, CLASSIFY_PATH, COMPLETION_PATH, EMBEDDING_PATH
from serving.node.state_file import SavedReplica
from serving.protocol.messages import Task

ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=5)
ALIVE_TIMEOUT = aiohttp.ClientTimeout(total=5)

# An engine can give a first token, which comes of reading the prompt, and then hang.
PROBE_TOKENS = 8
TEXT = {"input": "Hello"}
# Each way to ask, and the field that an answer has. A base model has no chat template, and vLLM serves
# /classify beside /v1.
QUESTIONS: dict[Task, list[tuple[str, dict[str, Any], str]]] = {
    Task.GENERATE: [
        ("/v1" + CHAT_PATH, {"messages": [{"role": "user", "content": "Count from 1 to 20."}]}, "choices"),
        ("/v1" + COMPLETION_PATH, {"prompt": "1, 2, 3,"}, "choices"),
    ],
    Task.EMBED: [("/v1" + EMBEDDING_PATH, TEXT, "data")],
    Task.CLASSIFY: [("/v1" + CLASSIFY_PATH, TEXT, "data"), (CLASSIFY_PATH, TEXT, "data")],
}
WRONG_QUESTION = (400, 404, 405, 422, 501)
HINTS = {
    **dict.fromkeys((401, 403), " It wants a key of its own, or another: see --upstream-key-file."),
    **dict.fromkeys((404, 405), " Check the fleet's URL, --task and --upstream-model."),
    501: " Check the fleet's --task, and that the server was started for it (llama-server: --embeddings).",
}


class ProbeFailed(Exception):
    def __init__(self, reason: str, *, silent: bool = False, busy: bool = False) -> None:
        super().__init__(reason)
        # It gave no answer at all.
        self.silent = silent
        # A healthy replica that is full could have done the same.
        self.busy = busy


@dataclass(frozen=True)
class Served:
    model: str
    device: str
    # When each phase of its start ended, which only the built-in engine tells.
    ends: dict[str, float] = field(default_factory=dict)


class Prober:
    def __init__(self, session: aiohttp.ClientSession, kept: SavedReplica, key: Callable[[], str]) -> None:
        self._session = session
        self._kept = kept
        self._key = key

    async def find_model(self) -> Served:
        order = self._kept.order
        if order.upstream_model:
            return Served(order.upstream_model, device="")
        async with self._call("GET", "/v1/models") as reply:
            if reply.status == 404:
                raise ProbeFailed(
                    f"It has no {self._kept.report.url}/models. Check the URL, or give --upstream-model."
                )
            if reply.status != 200:
                raise _refused(f"{self._kept.report.url}/models", reply.status)
            cards = {str(card["id"]): card for card in (await reply.json(content_type=None))["data"]}
            model = next(iter(cards)) if len(cards) == 1 else order.fleet_name
            if model not in cards:
                raise ProbeFailed(
                    f"It serves {len(cards)} models. Add the fleet with --upstream-model, to name one."
                )
            card = cards[model]
            return Served(model, str(card.get("device", "")), card.get("ends", {}) if order.model else {})

    async def tell_of_neighbours(self, engines: int) -> str:
        async with self._call("PUT", f"/v1/neighbours/{engines}") as reply:
            return await reply.text()

    async def real_answer(self, model: str = "", tokens: int = PROBE_TOKENS) -> None:
        """Have the model do its work once. A health page can pass while it cannot."""
        model = model or self._kept.report.model
        limit = {"max_tokens": tokens} if self._kept.order.task == Task.GENERATE else {}
        statuses = []
        for path, question, expected in QUESTIONS[self._kept.order.task]:
            async with self._call("POST", path, {"model": model, **question, **limit}) as reply:
                if reply.status == 200:
                    if not (await reply.json(content_type=None))[expected]:
                        raise ProbeFailed("Its answer is empty.")
                    return
                statuses.append(reply.status)
            if reply.status not in (*WRONG_QUESTION, 500):
                break
        raise _refused(
            f"a request for {model!r}", next((s for s in statuses if s not in WRONG_QUESTION), statuses[0])
        )

    async def sign_of_life(self) -> None:
        """Costs the model nothing, and takes no slot."""
        async with self._call("GET", "/v1/models") as reply:
            if reply.status >= 500:
                raise _refused("a probe", reply.status)

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        key = self._key()
        try:
            async with self._session.request(
                method,
                self._kept.report.url.removesuffix("/v1") + path,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=ANSWER_TIMEOUT if body else ALIVE_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                yield reply
        except TimeoutError:
            untried_tls = self._kept.report.url.startswith("https:") and not self._kept.report.first_answer_at
            hint = " If it does not speak TLS, its URL begins with http://." if untried_tls else ""
            raise ProbeFailed(f"It does not answer in time.{hint}", silent=True, busy=True) from None
        except aiohttp.ClientConnectorError as error:
            raise ProbeFailed(
                f"It cannot be reached: {error.strerror or error.os_error}.", silent=True
            ) from None
        except aiohttp.ClientError as error:
            # Its text can hold the request's headers, and so the key.
            raise ProbeFailed(f"It breaks off its answer ({type(error).__name__}).") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ProbeFailed("Its answer is not in OpenAI's format.") from None


def _refused(what: str, status: int) -> ProbeFailed:
    return ProbeFailed(
        f"It answers {what} with status {status}.{HINTS.get(status, '')}", busy=status in (429, 503)
    )
