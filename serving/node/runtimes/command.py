"""The runtime of a fleet's own `--command`, which runs behind the auth proxy."""

from collections.abc import Awaitable, Callable

from serving.node.runtimes.process import ProcessRuntime
from serving.node.settings import PYTHON


class CommandRuntime(ProcessRuntime):
    loading_reason = "Waiting for it to answer on its port of 127.0.0.1."

    async def start(self, wait_until_ready: Callable[[], Awaitable[None]]) -> None:
        await self._launch((*PYTHON, "serving.node.runtimes.auth_proxy"))
        await wait_until_ready()

    def _exit_detail(self, code: int | None) -> str:
        # Once it has served a request, its log could contain a prompt.
        return (
            f"Its log is {self._log}." if self.replica.report.first_answer_at else super()._exit_detail(code)
        )
