"""Looking a key up in the router's cache."""

import asyncio

import pytest

from serving.router.auth import Authenticator


@pytest.mark.parametrize("turns", range(4))
def test_a_disconnect_just_as_the_keys_are_reloaded_still_cancels_the_request(turns):
    async def no_keys():
        return {}

    async def scenario():
        authenticator = Authenticator(no_keys)
        request = asyncio.create_task(authenticator.identify("Bearer unknown"))
        await asyncio.sleep(0.01)
        refreshing = asyncio.create_task(authenticator.refresh_forever())
        for _ in range(turns):
            await asyncio.sleep(0)
        was_running = request.cancel()
        await asyncio.gather(request, return_exceptions=True)
        refreshing.cancel()
        assert request.cancelled() == was_running

    asyncio.run(scenario())
