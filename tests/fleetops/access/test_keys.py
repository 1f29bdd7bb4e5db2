from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.keys import ID_LENGTH, active_key, create_key, resume_key, revoke_key, throttle_key
from fleetops.access.models import ApiKey, KeyThrottle, Scope
from fleetops.access.permissions import Denied
from fleetops.access.users import change_user, disable_user, enable_user
from fleetops.errors import Refusal
from serving.router.auth import key_digest

HOUR = timedelta(hours=1)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_a_key_records_its_last_use_and_ends_at_its_expiry(client, admin, monkeypatch):
    key = create_key(admin, admin, [Scope.METRICS], expires_at=(end := timezone.now() + HOUR))
    assert ApiKey.objects.get().last_used_at is None
    for now, status, used in ((end - HOUR, 200, end - HOUR), (end - HOUR / 2, 200, end - HOUR / 2)):
        monkeypatch.setattr(timezone, "now", lambda now=now: now)
        assert client.get("/api/", headers=bearer(key)).status_code == status
        assert ApiKey.objects.get().last_used_at == used
    monkeypatch.setattr(timezone, "now", lambda: end)
    assert client.get("/api/", headers=bearer(key)).status_code == 401


def test_disabling_ends_logins_and_keys_and_enabling_brings_neither_back(client, admin, make_user):
    client.force_login(maria := make_user("maria", Scope.METRICS))
    key = create_key(maria, maria, [Scope.METRICS])
    for change in (disable_user, enable_user):
        cookie = client.cookies["sessionid"].value
        change(admin, maria)
        assert client.get("/dashboard/").url.startswith("/login/")
        assert client.get("/metrics", headers=bearer(key)).status_code == 401
        client.cookies["sessionid"] = cookie
    assert client.post("/login/", {"username": "maria", "password": "a long password"}).status_code == 302
    assert client.get("/dashboard/").status_code == 200


def test_an_id_that_is_not_text_names_no_key(admin):
    with pytest.raises(Refusal, match="There is no key"):
        revoke_key(admin, "fo_\udcff")


def test_the_last_admin_stays(admin):
    for change in (lambda: disable_user(admin, admin), lambda: change_user(admin, admin, admin=False)):
        with pytest.raises(Refusal, match="only admin"):
            change()


def test_a_new_key_is_no_way_around_limits_or_a_pause(admin, fleet, make_user):
    maria = make_user("maria", Scope.INFER)
    throttle_key(admin, create_key(admin, maria, [Scope.INFER]), fleet.id, 2 * HOUR, 1000)
    first = create_key(admin, maria, [Scope.INFER], limits={"requests_per_minute": 10})
    throttle_key(admin, first, fleet.id, HOUR)
    revoke_key(maria, first)
    second = active_key(
        key_digest(create_key(maria, maria, [Scope.INFER], limits={"requests_per_minute": 99}))
    )
    assert (second.requests_per_minute, second.throttles.get().requests_per_minute) == (10, 0)
    resume_key(admin, second.id, fleet.id)
    assert not KeyThrottle.objects.filter(requests_per_minute=0).exists()


def test_an_operator_throttles_only_the_keys_of_their_own_fleet(admin, fleet, make_fleet, make_user):
    other, operator = make_fleet("other"), make_user("operator", Scope.OPERATE, fleet)
    ours, theirs = (create_key(admin, admin, [Scope.INFER], each.id) for each in (fleet, other))
    with pytest.raises(Denied):
        throttle_key(operator, theirs, other.id, HOUR)
    for unknown in (theirs[:ID_LENGTH], "fo_0000000000"):
        with pytest.raises(Refusal, match=f"There is no key '{unknown}' that may call this fleet"):
            throttle_key(operator, unknown, fleet.id, HOUR)
    assert "throttled to 5 requests a minute" in str(throttle_key(operator, ours, fleet.id, HOUR, 5))
    assert not resume_key(operator, ours, fleet.id).throttles.exists()


@pytest.mark.parametrize(("period", "rate"), [(timedelta(days=31), None), (HOUR, 0), (HOUR, 10**12 + 1)])
def test_a_throttle_has_limits(admin, fleet, period, rate):
    with pytest.raises(Refusal, match="A throttle"):
        throttle_key(admin, create_key(admin, admin, [Scope.INFER]), fleet.id, period, rate)
