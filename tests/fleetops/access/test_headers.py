import runpy
import secrets
from importlib.util import find_spec

import pytest
from django.test import Client

from fleetops.access.models import Scope
from tests.support.site import Site

HTTPS = "https://fleet.example.org"


@pytest.fixture
def behind_tls(settings, monkeypatch):
    monkeypatch.setenv("FLEETOPS_PUBLIC_URL", HTTPS)
    for name, value in runpy.run_path(find_spec("fleetops.settings").origin).items():
        if name.startswith(("SECURE_", "CSRF_", "SESSION_")):
            setattr(settings, name, value)


@pytest.mark.parametrize("path", ["/", "/login/", "/dashboard/", "/admin/", "/none/", "/static/icon.svg"])
def test_every_response_has_a_policy_that_allows_only_the_sites_own_files(client, admin, path):
    client.force_login(admin)
    policy = dict(each.split(maxsplit=1) for each in client.get(path)["Content-Security-Policy"].split(";"))
    assert (policy["default-src"], policy["frame-ancestors"]) == ("'none'", "'none'")
    assert set(policy.values()) == {"'none'", "'self'"}


def test_a_form_from_elsewhere_changes_nothing(admin, fleet, make_user):
    (client := Client(enforce_csrf_checks=True)).force_login(admin)
    maria, replica = make_user("maria"), fleet.replicas.create(state="ready")
    granting = {"grant": "", "grant-scope": Scope.DECIDE}
    assert client.post("/users/maria/", granting).status_code == 403
    assert client.post(f"/dashboard/chat/replicas/{replica}/drain/").status_code == 403
    assert maria.all_grants() == []


@pytest.mark.usefixtures("behind_tls")
def test_behind_tls_cookies_are_secure_and_plain_http_is_redirected(client, admin):
    response = client.post("/login/", {"username": "admin", "password": "admin's password"})
    assert [response.cookies[name]["secure"] for name in ("sessionid", "csrftoken")] == [True, True]
    assert "max-age" in response["Strict-Transport-Security"]
    assert client.get("/login/", headers={"X-Forwarded-Proto": "http"}).url == f"{HTTPS}/login/"


@pytest.mark.slow
@pytest.mark.any_database
def test_the_deployment_check_is_clean_with_an_https_url(tmp_path, home):
    site = Site(tmp_path)
    home.secret_key.write_text(secrets.token_urlsafe(50))
    flags = ("--deploy", "--fail-level", "WARNING")
    done = site.attempt("check", *flags, FLEETOPS_PUBLIC_URL=HTTPS, FLEETOPS_HOME=str(home.path))
    assert (done.returncode, done.stdout) == (0, "System check identified no issues (0 silenced).\n"), (
        done.stderr
    )
