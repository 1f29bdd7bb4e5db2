"""Every way to set a password applies the rules, and is in the audit log."""

import io

import pytest

from fleetops.access.models import Event, User
from fleetops.access.users import disable_user
from fleetops.cli.management.commands import changepassword
from fleetops.errors import Refusal
from tests.support.commands import run

WEAK = ["password", "Password1", "73915284620", "maria.rossi1", "Fleetops2026!", " " * 9, "x7#kq"]


@pytest.mark.parametrize("weak", WEAK)
def test_a_weak_password_is_refused_everywhere(client, make_user, monkeypatch, weak):
    monkeypatch.setattr("sys.stdin", io.StringIO(weak))
    with pytest.raises(Refusal, match="password"):
        run("user add maria.rossi --password-stdin")
    client.force_login(maria := make_user("maria.rossi"))
    monkeypatch.setattr(changepassword, "getpass", lambda prompt: weak)
    with pytest.raises(Refusal, match="unchanged"):
        run("changepassword maria.rossi")
    sent = {"password": "", "password-old_password": "a long password"}
    page = client.post("/account/", sent | {f"password-new_password{n}": weak for n in (1, 2)})
    maria.refresh_from_db()
    assert (page.status_code, maria.check_password("a long password")) == (400, True)


def test_the_command_is_logged_and_undoes_nothing_that_happened_while_it_asked(admin, make_user, monkeypatch):
    maria = make_user("maria")
    monkeypatch.setattr(
        changepassword, "getpass", lambda prompt: disable_user(admin, maria) or "a new password"
    )
    run("changepassword maria")
    maria.refresh_from_db()
    assert (maria.check_password("a new password"), maria.is_active) == (True, False)
    assert Event.objects.latest("id").text == "Set the password of maria."


def test_djangos_own_ways_change_nothing(client, admin, monkeypatch):
    client.force_login(admin)
    sent = {"old_password": "admin's password", "new_password1": "a new one!", "new_password2": "a new one!"}
    assert client.post("/admin/password_change/", sent).url == "/account/"
    monkeypatch.setenv("DJANGO_SUPERUSER_PASSWORD", "password")
    with pytest.raises(Refusal, match="user add NAME --admin"):
        run("createsuperuser --noinput --username root --email root@example.org")
    assert User.objects.get().check_password("admin's password")
