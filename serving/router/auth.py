"""Who is calling, and which fleets they may use. A request only ever reads memory."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from serving.api.errors import ApiError

logger = logging.getLogger(__name__)

REFRESH_S = 0.25
REFRESH_WAIT_S = 1.5
NO_SUCH_KEY = "The API key is unknown, revoked or expired."


@dataclass(frozen=True)
class Route:
    fleet_id: str
    name: str
    created: int
    switched_off: bool
    # Something else runs it, and routes to it.
    observed: bool = False
    # What an operator has done to the key on this fleet: requests a minute, or a Unix time.
    throttle: int | None = None
    paused_until: float | None = None


class KeyLimits(Struct, frozen=True, omit_defaults=True):
    """Requests and tokens are for a minute."""

    concurrent: int | None = None
    requests: int | None = None
    tokens: int | None = None
    # Requests a minute, to the one fleet that is being asked.
    throttle: int | None = None


@dataclass(frozen=True)
class Caller:
    key_id: str
    may_infer: bool
    routes: Mapping[str, Route]
    limits: KeyLimits | None = None

    def throttled_for(self, route: Route) -> "Caller":
        if route.throttle is None:
            return self
        return replace(self, limits=structs.replace(self.limits or KeyLimits(), throttle=route.throttle))


# Every live key, by its digest.
Directory = Callable[[], Awaitable[Mapping[str, Caller]]]


def key_digest(key: str) -> str:
    """A key is 256 random bits, so a fast, unsalted hash is enough."""
    return hashlib.sha256(key.encode()).hexdigest()


class Authenticator:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._known: Mapping[str, Caller] | None = None
        # By header, since the last refresh: it spares a hash for each request.
        self._recognized: dict[str, Caller] = {}
        self._next_refresh = asyncio.Event()
        self._used: set[str] = set()

    def take_used(self) -> set[str]:
        used, self._used = self._used, set()
        return used

    async def refresh_forever(self) -> None:
        warned = False
        while True:
            refreshed, self._next_refresh = self._next_refresh, asyncio.Event()
            try:
                self._known, warned = await self._directory(), False
            except Exception as error:
                if not warned:
                    logger.warning("Serving on with the keys last known: %r", error)
                warned = True
            self._recognized = {}
            refreshed.set()
            await asyncio.sleep(REFRESH_S)

    async def identify(self, authorization: str) -> Caller:
        if caller := self._recognized.get(authorization):
            return caller
        digest = _digest_in(authorization)
        caller = self._known.get(digest) if self._known else None
        if not (caller and caller.may_infer):
            await self._await_refresh()
            caller = self._caller(digest)
        self._recognized[authorization] = caller
        self._used.add(caller.key_id)
        return caller

    async def route(self, caller: Caller, authorization: str, name: str) -> Route:
        route = caller.routes.get(name)
        if route is None or route.switched_off or route.observed:
            await self._await_refresh()
            route = self._caller(_digest_in(authorization)).routes.get(name)
        if route is None:
            message = f"The model {name[:100]!r} does not exist, or this key may not use it."
            raise ApiError(404, message, code="model_not_found", param="model")
        if route.observed:
            message = f"The model {name!r} is only observed by this site. Send requests to where it runs."
            raise ApiError(404, message, code="model_not_found", param="model")
        return route

    async def _await_refresh(self) -> None:
        """Before any refusal: the key, the grant or the fleet may be a moment old."""
        try:
            async with asyncio.timeout(REFRESH_WAIT_S):
                await self._next_refresh.wait()
        except TimeoutError:
            pass

    def _caller(self, digest: str) -> Caller:
        if self._known is None:
            raise ApiError(503, "The site cannot read its keys. Try again.", code="keys_unavailable")
        if (caller := self._known.get(digest)) is None:
            raise ApiError(401, NO_SUCH_KEY, code="invalid_api_key")
        if not caller.may_infer:
            raise ApiError(403, "The key, or its owner, lacks the scope 'infer'.", code="missing_scope")
        return caller


def _digest_in(authorization: str) -> str:
    scheme, _, key = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not key:
        raise ApiError(401, "Send an API key, as 'Authorization: Bearer KEY'.", code="invalid_api_key")
    return key_digest(key.strip())
