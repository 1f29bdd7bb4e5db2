"""Lets the pages of listed origins call the API from a browser. Keys are headers, so no cookie is allowed."""

from collections.abc import Collection

from serving.router.client_connection import ClientConnection

EXPOSED = b"retry-after, x-request-id, x-should-retry, x-fleetops-replica, x-fleetops-queue-ms"


def allow_origin(client: ClientConnection, origins: Collection[str]) -> None:
    client.cors_headers = ((b"vary", b"origin"),)
    if (origin := client.header(b"origin")) in origins:
        client.cors_headers += (
            (b"access-control-allow-origin", origin.encode()),
            (b"access-control-expose-headers", EXPOSED),
        )


async def answer_preflight(client: ClientConnection) -> None:
    """A preflight has no key. The browser refuses the page unless the answer names its origin."""
    await client.reply(
        200,
        b"{}",
        (b"access-control-allow-methods", b"GET, POST"),
        (b"access-control-allow-headers", client.header(b"access-control-request-headers").encode("latin-1")),
        (b"access-control-max-age", b"600"),
    )
