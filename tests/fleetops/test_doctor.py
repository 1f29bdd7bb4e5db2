import io
import json
from contextlib import suppress
from importlib.metadata import version

import pytest
from django.core.management import call_command

from benchmarks.router.loopback import free_port
from fleetops.doctor import host
from fleetops.errors import Refusal
from fleetops.fleets.models import Alert
from fleetops.record import site_key
from fleetops.record.models import Body
from serving.protocol import redis_keys
from serving.protocol.messages import NodeReport
from serving.protocol.redis_clients import shared_time


@pytest.fixture
def doctor(admin, home, redis):
    home.secret_key.touch(mode=0o600)

    def findings_of(check, status="fault"):
        with suppress(Refusal):
            call_command("doctor", "--json", stdout=(output := io.StringIO()))
        findings = json.loads(output.getvalue())["findings"]
        assert all(each["remedy"] for each in findings if each["status"] in ("fault", "warning"))
        own = [each for each in findings if (each["check"], each["status"]) == (check, status)]
        return " ".join(f"{each['text']} {each['remedy']}" for each in own)

    return findings_of


def report(redis, name, age_s=0, **fields):
    stated = {"at": shared_time(redis) - age_s, "version": version("fleetops")} | fields
    redis.hset(redis_keys.NODE_REPORTS, name, NodeReport(**stated).model_dump_json())


def test_without_redis_it_goes_on_with_what_needs_none(doctor, redis_server):
    redis_server.stop()
    assert "Redis cannot be used" in doctor("redis")
    assert "Fix redis first" in doctor("nodes", "skipped")
    assert "The only entry verifies" in doctor("record", "ok")


def test_a_redis_that_may_evict_keys(doctor, redis):
    redis.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    assert "noeviction" in doctor("redis", "warning")


def test_keys_that_are_wrong_or_exposed(doctor, home):
    home.secret_key.chmod(0o644)
    site_key.create(home.signing_key)
    assert f"chmod 600 {home.secret_key}" in (text := doctor("keys"))
    assert "is not the key that signs the record" in text


def test_a_full_disk(doctor, monkeypatch):
    monkeypatch.setattr(host, "FULL_BYTES", 2**60)
    assert "free some space" in doctor("disk")


def test_a_changed_entry(doctor, fleet):
    Body.objects.filter(entry=3).update(content=b"{}")
    assert "Entry 3 is bad" in doctor("record")


def test_nodes_that_are_silent_skewed_older_or_out_of_reach(doctor, redis, fleet):
    assert "No node is reporting" in doctor("nodes")
    report(redis, "quiet", age_s=60)
    report(redis, "early", age_s=-60, clock_ahead_s=90, version="0.0.1")
    fleet.replicas.create(node="early", state="ready", key="k", url=f"http://127.0.0.1:{free_port()}/v1")
    assert "quiet is silent" in (text := doctor("nodes"))
    assert "cannot reach early's replica" in text
    assert "runs fleetops 0.0.1" in doctor("nodes", "warning")
    assert "The node early is 90.0 s ahead of Redis" in doctor("clocks")
    assert "The controller is not responding" in doctor("processes")


def test_a_device_that_is_not_there(doctor, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97")
    assert "names no GPU here" in doctor("devices")


def test_every_alert_has_a_remedy(doctor, fleet):
    for kind in Alert:
        fleet.alert(kind, "Amiss.")
    assert (doctor("fleets") + doctor("fleets", "warning")).count("chat: Amiss.") == len(Alert)
    assert "logs/worker.log" in doctor("fleets")


@pytest.mark.slow
def test_with_no_site_it_says_so_and_makes_none(site):
    done = site.attempt("doctor")
    assert (done.returncode, site.home.exists()) == (1, False)
    assert "There is no site in" in done.stdout
