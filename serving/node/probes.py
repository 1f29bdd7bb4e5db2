"""Asking a replica whether it works."""

from dataclasses import dataclass

import aiohttp

from serving.api.bodies import CHAT_PATH, COMPLETION_PATH
from serving.orders import StartOrder

ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=60, sock_connect=5)
ALIVE_TIMEOUT = aiohttp.ClientTimeout(total=5)


class ProbeFailed(Exception):
    pass


@dataclass(frozen=True)
class Served:
    model: str
    device: str


async def real_answer(session: aiohttp.ClientSession, url: str, order: StartOrder) -> Served:
    """Have the replica generate a token. A health page can pass while the model cannot answer."""
    try:
        served = await _served(session, url, order)
        request = {"model": served.model, "max_tokens": 1}
        chat = request | {"messages": [{"role": "user", "content": "Hello"}]}
        statuses = []
        # A base model has no chat template.
        for path, body in ((CHAT_PATH, chat), (COMPLETION_PATH, request | {"prompt": "Hello"})):
            async with session.post(
                url + path, json=body, timeout=ANSWER_TIMEOUT, allow_redirects=False
            ) as reply:
                if reply.status == 200 and (await reply.json(content_type=None))["choices"]:
                    return served
                statuses.append(reply.status)
        raise ProbeFailed(f"It answers a request for {served.model!r} with status {statuses[0]}.")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _unreachable(error) from None
    except (ValueError, LookupError, TypeError):
        raise ProbeFailed("Its answer is not in OpenAI's format.") from None


async def sign_of_life(session: aiohttp.ClientSession, url: str) -> None:
    """Costs the model nothing, so a replica that is merely full still passes."""
    try:
        async with session.get(url + "/models", timeout=ALIVE_TIMEOUT, allow_redirects=False) as reply:
            if reply.status >= 500:
                raise ProbeFailed(f"It answers a probe with status {reply.status}.")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _unreachable(error) from None


async def _served(session: aiohttp.ClientSession, url: str, order: StartOrder) -> Served:
    if order.upstream_model:
        return Served(order.upstream_model, device="")
    async with session.get(url + "/models", timeout=ALIVE_TIMEOUT, allow_redirects=False) as reply:
        if reply.status != 200:
            raise ProbeFailed(f"It answers {url}/models with status {reply.status}.")
        cards = {str(card["id"]): card for card in (await reply.json(content_type=None))["data"]}
    model = next(iter(cards)) if len(cards) == 1 else order.fleet_name
    if model not in cards:
        raise ProbeFailed(f"It serves {len(cards)} models. Add the fleet with --upstream-model, to name one.")
    return Served(model, device=str(cards[model].get("device", "")))


def _unreachable(error: Exception) -> ProbeFailed:
    if isinstance(error, TimeoutError):
        return ProbeFailed("It does not answer in time.")
    return ProbeFailed(f"It cannot be reached: {error}")
