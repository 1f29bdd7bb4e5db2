"""Who is calling, and which fleets they may use."""

import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from serving.api.errors import ApiError

REMEMBER_S = 1


@dataclass(frozen=True)
class Route:
    fleet_id: str
    name: str
    created: int
    switched_off: bool


@dataclass(frozen=True)
class Caller:
    may_infer: bool
    routes: Mapping[str, Route]


# The site's answer for a key's digest: None if the key is unknown or revoked.
LookUp = Callable[[str], Awaitable[Caller | None]]


def key_digest(key: str) -> str:
    """A key is 256 random bits, so a fast, unsalted hash is enough."""
    return hashlib.sha256(key.encode()).hexdigest()


class Callers:
    def __init__(self, look_up: LookUp) -> None:
        self._look_up = look_up
        self._known: dict[str, tuple[float, Caller]] = {}

    async def identify(self, authorization: str, *, fresh: bool = False) -> Caller:
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise ApiError(401, "Send an API key, as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        digest = key_digest(key.strip())
        good_until, remembered = self._known.get(digest, (0, None))
        if remembered and not fresh and time.monotonic() < good_until:
            return remembered
        caller = await self._look_up(digest)
        if caller is None:
            raise ApiError(401, "The API key is unknown or revoked.", code="invalid_api_key")
        if not caller.may_infer:
            raise ApiError(403, "The key, or its owner, lacks the scope 'infer'.", code="missing_scope")
        self._known[digest] = (time.monotonic() + REMEMBER_S, caller)
        return caller

    async def route(self, authorization: str, name: str) -> Route:
        route = (await self.identify(authorization)).routes.get(name)
        if route is None or route.switched_off:
            # Never refuse from memory: the fleet or the grant may be a moment old.
            route = (await self.identify(authorization, fresh=True)).routes.get(name)
        if route is None:
            message = f"The model {name[:100]!r} does not exist, or this key may not use it."
            raise ApiError(404, message, code="model_not_found", param="model")
        return route
