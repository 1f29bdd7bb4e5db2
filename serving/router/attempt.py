"""One attempt at a request, on one replica."""

import time
from collections.abc import Callable

import msgspec
from msgspec import Raw

from serving.api import sse
from serving.api.errors import ApiError
from serving.api.parsing import (
    NotAnAnswer,
    Usage,
    as_one_chunk,
    error_in,
    read_error,
    read_fields,
    text_size,
    usage_in,
    with_model,
)
from serving.api.request_body import CLASSIFY_PATH, MAX_BODY_BYTES
from serving.protocol.routing_table import Target
from serving.router.admission.tickets import Ticket
from serving.router.client_connection import ClientConnection
from serving.router.failures import AttemptMoved, ReplicaFailed, failure_or_refusal
from serving.router.http_client import (
    ConnectionBroken,
    ConnectionPool,
    ReplicaConnection,
    Unreachable,
    address_of,
)
from serving.router.request import BYTES_PER_TOKEN, MAX_COUNT, Request
from serving.router.stream import Stream

# A write that takes longer was waiting for the client.
SLOW_WRITE_S = 0.02
# llama-server reports the usage of one choice. Text this much longer than the report gives that away.
UNDERCOUNT = 1.5


class Upstreams:
    """A router's connections, and what it has found that each server does differently."""

    def __init__(self) -> None:
        self.pool = ConnectionPool()
        self.refuse_stream_options: set[str] = set()
        # vLLM serves /classify beside /v1, and SGLang within it.
        self.classify_at_root: dict[str, bool] = {}


class Attempt:
    def __init__(
        self,
        upstreams: Upstreams,
        client: ClientConnection,
        request: Request,
        stream: Stream | None,
        ticket: Ticket,
        target: Target,
    ) -> None:
        self.client, self.request, self.stream = client, request, stream
        self.ticket, self.target = ticket, target
        self.started_at = self.progress_at = self.metered_at = time.monotonic()
        self.first_token_at: float | None = None
        self.events = self.events_seen = self.written_bytes = 0
        # A request that was moved for silence may simply be slower than any that the fleet has seen.
        self.grace_s = 0.0
        self.reached = False
        # Its client held it up, so its time says nothing of the replica.
        self.stalled = False
        self.usage: Usage | None = None
        self._upstreams = upstreams
        self._connection: ReplicaConnection | None = None

    @property
    def tokens(self) -> tuple[int, int]:
        """Read and written: as the replica reports them, or else estimated."""
        usage = self.stream.usage if self.stream else self.usage
        size = self.stream.transcript.size if self.stream else self.written_bytes
        estimate = -(-size // BYTES_PER_TOKEN)
        if not usage or usage.prompt_tokens is None:
            return self.request.prompt_tokens, estimate
        read, written = _plausible(usage.prompt_tokens), _plausible(usage.completion_tokens or 0)
        if self.request.choices > 1 and estimate > UNDERCOUNT * written:
            return max(read, self.request.prompt_tokens), estimate
        return read, written

    def move(self, why: AttemptMoved) -> None:
        if self._connection:
            self._connection.abort(why)

    async def run(self, key: str, on_first_token: "FirstToken") -> bytes:
        """Passes a stream on, all but its last events; returns an answer that is not streamed."""
        try:
            connection = await self._accepted(key)
            if self.stream:
                content = b""
                await self._relay_stream(connection, self.stream, on_first_token)
            else:
                content = self._renamed(await connection.read_all())
            self._connection = None
            connection.release()
            return content
        except (NotAnAnswer, RecursionError):
            raise ReplicaFailed("its answer is not in OpenAI's format") from None
        finally:
            if self._connection:
                self._connection.abort()
                self._connection = None

    async def _accepted(self, key: str) -> ReplicaConnection:
        upstreams, request, url = self._upstreams, self.request, self.target.url
        ask_for_usage = url not in upstreams.refuse_stream_options
        at_root = request.path == CLASSIFY_PATH and upstreams.classify_at_root.get(url, False)
        connection = await self._send(key, ask_for_usage, at_root)
        if connection.status == 200:
            return connection
        error = await self._read_refusal(connection)
        if (
            request.stream
            and ask_for_usage
            and error.status < 500
            and "stream_options" in f"{error} {error.param}"
        ):
            if (connection := await self._send(key, False, at_root)).status == 200:
                upstreams.refuse_stream_options.add(url)
                return connection
            error = await self._read_refusal(connection)
        elif request.path == CLASSIFY_PATH and error.status == 404:
            if (connection := await self._send(key, False, not at_root)).status == 200:
                upstreams.classify_at_root[url] = not at_root
                return connection
            error = await self._read_refusal(connection)
        raise failure_or_refusal(error)

    async def _read_refusal(self, connection: ReplicaConnection) -> ApiError:
        error = read_error(await connection.read_all(), connection.status)
        self._connection = None
        connection.release()
        return error

    async def _send(self, key: str, ask_for_usage: bool, at_root: bool) -> ReplicaConnection:
        url, pool = self.target.url, self._upstreams.pool
        if not url:
            raise Unreachable("it has left the rotation")
        address = address_of(url)
        opening, rest = self.request.body_for(self.target.model, ask_for_usage=ask_for_usage)
        base = address.path.removesuffix("/v1") if at_root else address.path
        authorization = f"authorization: Bearer {key}\r\n" if key else ""
        head = (
            f"POST {base}{self.request.path} HTTP/1.1\r\nhost: {address.host_header}\r\n{authorization}"
            "user-agent: fleetops\r\naccept-encoding: identity\r\ncontent-type: application/json\r\n"
            f"content-length: {len(opening) + len(rest)}\r\nx-request-id: "
        ).encode() + b"%s\r\n\r\n%s" % (self.client.request_id, opening)
        connection = pool.take(url) or await pool.connect(url)
        while True:
            self._connection, self.reached = connection, True
            connection.send(head, rest)
            try:
                await connection.read_status()
                return connection
            except ConnectionBroken as failure:
                # A server may close an idle connection just as it is used.
                if isinstance(failure, AttemptMoved) or connection.has_responded or not connection.reused:
                    raise
            connection = await pool.connect(url)

    async def _relay_stream(
        self, connection: ReplicaConnection, stream: Stream, on_first_token: "FirstToken"
    ) -> None:
        client, reader, size = self.client, sse.EventReader(), stream.transcript.size
        part = await connection.read()
        if b"json" in connection.content_type and part.lstrip().startswith(b"{"):
            part = sse.frame(as_one_chunk(part + await connection.read_all()), sse.DONE)
        while True:
            arrived = reader.feed(part) if part else reader.finish()
            self.events += len(arrived)
            passed = stream.take(arrived)
            # A first event may hold only the role, which a server can send with its engine stuck.
            if self.first_token_at is None and (self.events > 1 or stream.transcript.size > size):
                self.first_token_at = time.monotonic()
                on_first_token(self)
            if passed:
                if not client.streaming:
                    await client.start_stream()
                writing_at = time.monotonic()
                await client.write(sse.frame(*passed))
                self.stalled |= time.monotonic() - writing_at > SLOW_WRITE_S
            if isinstance(stream.failure, ApiError):
                raise failure_or_refusal(stream.failure)
            if stream.failure:
                raise stream.failure
            if stream.done or (not part and stream.every_choice_ended):
                return
            if not part:
                raise ReplicaFailed("its stream ended early")
            if reader.held_bytes > MAX_BODY_BYTES:
                raise ReplicaFailed(f"an event of its stream is over {MAX_BODY_BYTES // 2**20} MiB")
            part = await connection.read()

    def _renamed(self, content: bytes) -> bytes:
        fields = read_fields(content)
        if error := error_in(fields, content):
            raise failure_or_refusal(error)
        self.usage = usage_in(fields)
        if self.usage is None or self.request.choices > 1:
            self.written_bytes = text_size(fields)
        if fields.get("model", name := Raw(msgspec.json.encode(self.request.model))) == name:
            return content
        return with_model(fields, self.request.model)


FirstToken = Callable[[Attempt], None]


def _plausible(tokens: int) -> int:
    return tokens if 0 <= tokens <= MAX_COUNT else 0
