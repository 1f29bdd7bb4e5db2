"""The runtime of the built-in engine (`--model`), which is forked from a standby or started fresh."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from serving.node.health.probes import ProbeFailed, Prober
from serving.node.runtimes.process import ProcessRuntime
from serving.protocol.messages import ReplicaState, RuntimeKind, StartKind


class EngineRuntime(ProcessRuntime):
    reserves_probe_slot = True
    _engine_count_sent = 0

    async def start(self, wait_until_ready: Callable[[], Awaitable[None]]) -> None:
        replica, spec, node = self.replica, self.replica.spec, self.node
        if replica.process is None and spec.standby and (standby := node.standbys.get_or_start(spec)):
            if standby.loaded_at is None:
                node.set_state(replica, ReplicaState.STARTING, self.loading_reason)
            await self._launch(standby, self._engine_count())
        loads_on_cpu = replica.process is None and not spec.gpus
        async with node.load_limit if loads_on_cpu else nullcontext():
            await self._launch(node.settings.engine_command, self._engine_count())
            await wait_until_ready()

    def phase_ends(self, model_card: Mapping[str, Any]) -> Mapping[str, float]:
        ends = dict(model_card.get("ends", {}))
        if self.replica.kind == StartKind.FORKED and "fork" in ends:
            ends["process"] = ends["fork"]
        return ends

    async def refresh(self, prober: Prober) -> None:
        """Tells the engine how many engines share the node's cores and memory."""
        if (count := self._engine_count()) != self._engine_count_sent:
            with suppress(ProbeFailed):
                async with prober.request("PUT", f"/v1/neighbours/{count}") as reply:
                    self.replica.report.engine = await reply.text()
                self._engine_count_sent = count

    def _engine_count(self) -> int:
        return sum(each.spec.runtime == RuntimeKind.ENGINE for each in self.node.live_replicas())
