"""Sleeps until a time on the monotonic clock."""

import asyncio
import time

TIMER_STEP_S = 0.001


async def sleep_until(moment: float) -> None:
    # uvloop rounds to the millisecond, and so may wake early.
    while (left_s := moment - time.monotonic()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(left_s, TIMER_STEP_S))
