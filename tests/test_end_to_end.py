"""One site with the real demo model, as each of its four users meets it."""

import json
import re
import subprocess

import openai
import psutil
import pytest
from playwright.sync_api import expect

from serving.node.runtimes.standbys import FORK_IS_SAFE
from tests.support.http import CLIENT, text_of
from tests.support.independent_verifier import verified_bodies

pytestmark = pytest.mark.slow

QUESTION = {
    "model": "demo",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 20,
}


def test_the_main_job(site, browser, tmp_path):
    site.start()
    a_client_calls_the_model(site)
    a_killed_replica_is_replaced_while_the_other_serves(site)
    a_reader_reads_and_verifies(site, browser.new_page(java_script_enabled=False), tmp_path)
    dashboard = an_admin_watches(site, browser.new_page())
    staff_decide(site, browser.new_page())
    expect(dashboard.locator(".tiles")).to_contain_text("1 of 1")
    expect(dashboard.locator("#replicas .state")).to_have_text(["ready", "failed"])

    assert f"Entry {6 + FORK_IS_SAFE}" in site.run_printed("A first decision:")
    site.interrupt()
    assert (site.process.wait(60), site.processes()) == (0, [])
    for log in site.home.glob("logs/**/*.log"):
        assert not re.search("Traceback|capital of France", log.read_text()), log


def a_client_calls_the_model(site):
    assert json.loads(site.run_printed("A first request:"))["choices"][0]["message"]["content"]
    client = site.client()
    assert [model.id for model in client.models.list()] == ["demo"]
    answer = client.chat.completions.create(**QUESTION).choices[0]
    assert ("Paris" in answer.message.content, answer.finish_reason) == (True, "stop")
    assert text_of(client.chat.completions.create(**QUESTION, stream=True)) == answer.message.content
    counting = {"model": "demo", "prompt": "one, two, three,", "temperature": 0, "max_tokens": 4}
    text = client.completions.create(**counting).choices[0].text
    assert text.startswith(" four")
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(**counting, stream=True)) == text
    )
    with pytest.raises(openai.AuthenticationError):
        site.client("wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**QUESTION | {"model": "other"})
    with pytest.raises(openai.BadRequestError, match="messages"):
        client.chat.completions.create(**QUESTION | {"messages": [{"role": "user"}]})


def a_killed_replica_is_replaced_while_the_other_serves(site):
    victim, _ = site.settled(2)
    process = psutil.Process(victim["pid"])
    assert process in site.processes()
    process.kill()
    for _ in range(3):
        assert "Paris" in text_of(site.client().chat.completions.create(**QUESTION, stream=True))
    site.settled(2, without=[victim["id"]])


def a_reader_reads_and_verifies(site, page, folder):
    page.goto(site.url)
    expect(page.locator(".entry.decision")).to_contain_text("demo starts at 2 replicas")
    # The replica that replaced the killed one was the first to be forked.
    starts = ["starts from a standby"] * FORK_IS_SAFE + ["starts"]
    expect(page.locator(".entry.cold-start")).to_contain_text(
        [re.compile(rf"{s} in \d+\.\d s") for s in starts]
    )
    expect(page.locator(".entry").first).to_have_css("position", "relative")
    page.get_by_role("link", name="Verify", exact=True).click()
    recipe = page.locator("pre").last.inner_text()
    checked = subprocess.run(["bash", "-ec", recipe], cwd=folder, capture_output=True, text=True, check=True)
    assert checked.stdout.startswith(f"All {3 + len(starts)} entries verify.")
    bodies = verified_bodies(lambda name: CLIENT.get(f"{site.url}/log/{name}").content, folder)
    assert [body["kind"] for body in bodies] == [
        "key",
        "configuration",
        "decision",
        *["cold-start"] * len(starts),
    ]
    assert page.context.cookies() == []
    page.goto(site.url + "/dashboard/")
    expect(page.locator("h1")).to_have_text("Log in")


def an_admin_watches(site, page):
    log_in(page, site.url + "/dashboard/", "admin", site.password)
    expect(page.locator("#fleets")).to_contain_text(re.compile(r"2 of 2\s+fixed at 2\s+≤ \d+ ms"))
    page.locator("#fleets").get_by_role("link", name="demo").click()
    expect(page.locator("#replicas .state")).to_have_text(["ready", "ready", "failed"])
    page.locator("#replicas th a").nth(1).click()
    expect(page.locator("#cold-start")).to_contain_text("Weights")
    expect(page.locator("#load")).to_contain_text(re.compile(r"\d [MG]iB"))
    expect(page.locator("#log")).to_contain_text("Serving demo on")
    page.locator("#facts").get_by_role("link", name="local").click()
    expect(page.locator("#log")).to_contain_text("of demo is ready.")
    page.goto(site.url + "/dashboard/demo/")
    return page


def staff_decide(site, page):
    site.run("user", "add", "maria", "--password-stdin", stdin="maria's password\n")
    site.run("grant", "maria", "decide", "--fleet", "demo")
    log_in(page, site.url + "/login/", "maria", "maria's password")
    page.get_by_role("link", name="Log a decision").click()
    page.get_by_role("spinbutton", name="Replicas", exact=True).fill("1")
    page.get_by_label("Why").fill("One is enough at night.")
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Publish and resize").click()
    expect(page.locator("h1")).to_have_text("demo goes from 2 to 1 replica")
    page.get_by_role("link", name="Thread").click()
    expect(page.locator(".entry").first).to_contain_text(
        re.compile("maria.*One is enough at night.", re.DOTALL)
    )
    assert page.goto(site.url + "/dashboard/").status == 403


def log_in(page, url, name, password):
    page.goto(url)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_role("button", name=f"Log out {name}")).to_be_visible()
