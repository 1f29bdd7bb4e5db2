"""The runtime of an external server (`--url`), which the node only probes."""

import asyncio
from collections.abc import Awaitable, Callable

from serving.node.runtimes.base import Runtime


class ExternalRuntime(Runtime):
    managed = False

    async def start(self, wait_until_ready: Callable[[], Awaitable[None]]) -> None:
        await wait_until_ready()

    async def wait_for_exit(self) -> str:
        """Never returns. Only the health checks can tell that the server has gone."""
        return await asyncio.Future[str]()

    async def stop(self) -> None:
        """Leaves the server running."""

    def api_key(self) -> str:
        spec = self.replica.spec
        table = self.node.subscriber.routing_table(spec.fleet_id)
        # During a rollout, two replicas can have the same URL and different keys.
        own = (target.key for target in table.targets if target.replica_id == spec.replica_id)
        return next(own, table.upstream_keys.get(spec.url, ""))
