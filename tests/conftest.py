import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.services import PostgreSQL
from fleetops.home import Home
from serving.system import startup
from tests.support import shared
from tests.support.node_agent import RunningAgent
from tests.support.redis_server import RedisServer
from tests.support.site import Site
from tests.support.stand_in import StandIn

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "Chromium", "Google Chrome")
# Each window would draw its own toolbar as pages, which takes a second. The list replaces Playwright's own.
UNWANTED_FEATURES = """
    PreloadTopChromeWebUI WebUIOmniboxPopup WebUIOmniboxAimPopup WebUIOmniboxFullPopup InitialWebUI
    WebUIReloadButton SpareRendererForSitePerProcess
    AimEnabled AvoidUnnecessaryBeforeUnloadCheckSync DestroyProfileOnBrowserClose HttpsUpgrades LensOverlay
    MediaRouter NetworkTimeServiceQuerying OptimizationHints PaintHolding PreconnectToSearch
"""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    startup.reduce_gc()
    with startup.gc_paused():
        return (yield)


@pytest.fixture(scope="module")
def chromium():
    path = next(filter(None, map(shutil.which, BROWSERS)))
    expect.set_options(timeout=30_000)
    flags = ["--disable-background-networking", "--disable-gpu"]
    flags.append("--disable-features=" + ",".join(UNWANTED_FEATURES.split()))
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        # Playwright runs an event loop in this thread.
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def browser(chromium):
    yield chromium
    for context in chromium.contexts:
        context.close()


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    home.create()
    return home


@pytest.fixture
def redis_server(home, settings):
    server = RedisServer(home)
    server.start()
    settings.REDIS_URL = server.url
    yield server
    server.stop()


@pytest.fixture
def redis(redis_server):
    return redis_server.client


@pytest.fixture
def postgresql():
    with PostgreSQL(durable=False) as server:
        yield server


@pytest.fixture
def stand_in():
    """Starts a paced replica at each call."""
    with ExitStack() as started:

        def start(**behaviour):
            replica = StandIn(**behaviour)
            started.callback(replica.kill)
            return replica

        yield start


@pytest.fixture
def agent(home, redis_server):
    agent = RunningAgent(home, redis_server.url)
    yield agent
    agent.close()


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="session")
def tiny_model():
    return shared.tiny_model()


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    try:
        yield site.start("--no-demo")
    finally:
        site.close()
