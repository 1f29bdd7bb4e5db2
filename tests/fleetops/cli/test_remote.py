"""`decide --site`, as a process of its own with no site and no database."""

import os
import pty
import subprocess
from dataclasses import replace

import pytest

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets import decisions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from tests.support.site import FLEETOPS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def maria(served, fleet, make_user):
    return make_user("maria", Scope.DECIDE, fleet)


@pytest.fixture
def laptop(served, tmp_path):
    environment = {"PATH": os.environ["PATH"], "FLEETOPS_HOME": str(tmp_path / "nothing")}
    command = [FLEETOPS, "decide", "chat", "--fixed", "1", "--why", "Größe\r\nzwei", "--site", served]

    def decide(*flags, **more):
        return subprocess.run(
            [*command, *flags], env=environment | more, capture_output=True, text=True, timeout=60
        )

    decide.command, decide.environment = command, environment
    return decide


def assert_signed_by(key):
    head = log.head()
    assert (head.content["text"], head.body.signer) == ("Größe\nzwei", key.fingerprint())


def test_a_prediction_is_signed_with_the_rest(maria, register_key, laptop):
    key = register_key(maria)
    assert laptop("--key", key.path, "--expect-replicas", "1", "--expect-within", "99.25").returncode == 0
    assert_signed_by(key)
    prediction = log.head().content["prediction"]
    assert (prediction["replicas"], prediction["within_percent"]) == (1, 99.25)


def test_a_key_with_a_passphrase_asks_for_it_on_the_terminal(maria, register_key, laptop):
    key = register_key(maria, "-t", "rsa", "-b", "2048", passphrase="open sesame")
    keyboard, terminal = pty.openpty()
    process = subprocess.Popen(
        [*laptop.command, "--key", key.path],
        env=laptop.environment,
        preexec_fn=lambda: os.login_tty(terminal),
    )
    os.close(terminal)
    wait_for(lambda: b"passphrase" in os.read(keyboard, 1024))
    os.write(keyboard, b"open sesame\n")
    assert process.wait(60) == 0
    os.close(keyboard)
    assert_signed_by(key)


def test_a_key_that_only_an_agent_holds(maria, register_key, laptop, home):
    key, socket = register_key(maria, "-t", "ecdsa"), home.sockets / "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_for(
                lambda: (
                    subprocess.run(
                        ["ssh-add", "-q", key.path], env={"SSH_AUTH_SOCK": socket, **laptop.environment}
                    ).returncode
                    == 0
                )
            )
            key.path.unlink()
            done = laptop("--key", f"{key.path}.pub", SSH_AUTH_SOCK=str(socket))
        finally:
            agent.terminate()
    assert done.stdout.startswith("Entry 5 fixes chat at 1 replica"), done.stderr
    assert_signed_by(type(key)(key.path.with_suffix(".pub")))
    assert "ssh-keygen cannot use" in laptop("--key", f"{key.path}.pub").stderr


def test_a_private_fleet_needs_an_api_key_as_well(admin, maria, fleet, register_key, laptop):
    key = register_key(maria)
    configure(admin, fleet, FleetSettings(level="private"))
    assert "no fleet 'chat'" in laptop("--key", key.path).stderr
    assert (
        laptop("--key", key.path, FLEETOPS_API_KEY=create_key(maria, maria, [Scope.DECIDE])).returncode == 0
    )
    assert_signed_by(key)


def test_nothing_is_signed_if_the_site_drafts_something_else(maria, register_key, laptop, monkeypatch):
    key, honest = register_key(maria), decisions.draft_decision
    monkeypatch.setattr(
        decisions,
        "draft_decision",
        lambda actor, fleet, asked, *_, **__: honest(actor, fleet, replace(asked, replicas=3, ceiling=3)),
    )
    assert "nothing was signed" in laptop("--key", key.path).stderr
    assert log.head().seq == 4


def test_a_decision_that_was_overtaken_is_refused_in_one_line(admin, maria, fleet, register_key, laptop):
    key = register_key(maria)
    decisions.decide(admin, fleet, Proposal(3, "First"))
    [line] = laptop("--key", key.path, "--replacing", "3").stderr.splitlines()
    assert "admin set this fleet to 3 in entry 5" in line
