import socket

import pytest
from django.core.management import CommandError

from fleetops.access.models import ApiKey
from fleetops.errors import Refusal
from fleetops.supervisor.signals import Interrupts
from tests.support.commands import run


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log.csv").write_text("time,count\n2025-03-01T10:00:00Z,5\n2025-03-01T10:01:00Z,5\n")
    return path


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("theirs {log}", "theirs is observed"),
        ("chat {log} --as outsider", "infer"),
        ("chat {log}.absent", "log.csv.absent"),
        ("chat {log} --speed 0", "'0' is not a number from"),
        ("chat {log} --skip 1h", "--skip passes the end"),
        ("chat {log} --site http://127.0.0.1:1", "set FLEETOPS_API_KEY"),
    ],
)
def test_bad_input_is_refused_before_a_key_is_made(fleet, make_user, log, monkeypatch, words, cause):
    monkeypatch.delenv("FLEETOPS_API_KEY", raising=False)
    make_user("outsider")
    run("fleet add theirs --observed")
    with pytest.raises((Refusal, CommandError), match=cause):
        run("replay " + words.format(log=log))
    assert not ApiKey.objects.exists()


def test_a_site_that_is_not_running_is_named_and_the_key_is_revoked(fleet, log, monkeypatch):
    # The signals are the test runner's.
    monkeypatch.setattr(Interrupts, "catch", lambda _: None)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FLEETOPS_BOUND_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(Refusal, match=r"The site is not running at http://127\.0\.0\.1.* up$"):
            run(f"replay chat {log}")
    assert ApiKey.objects.get().revoked_at
