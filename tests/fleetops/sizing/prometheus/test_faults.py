import pytest
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.sizing.models import Prometheus
from fleetops.sizing.prometheus import polling
from fleetops.sizing.prometheus.client import open_client
from fleetops.sizing.prometheus.polling import poll_all
from tests.support.fleets import alerts

URL = "http://127.0.0.1:1"


def test_an_unexpected_error_raises_an_alert_and_blocks_no_other_fleet(make_observed, monkeypatch):
    fleets, asked = [make_observed(name) for name in ("first", "second")], []
    for fleet in fleets:
        Prometheus.objects.create(fleet=fleet, url=URL, polled_until=timezone.now())

    def next_interval(_server, source, _now):
        asked.append(source.fleet)
        if source.fleet == fleets[0]:
            raise ValueError("a label")

    monkeypatch.setattr(polling, "next_interval", next_interval)
    poll_all()
    assert asked == fleets
    assert "could not be read" in alerts(fleets[0])
    assert alerts(fleets[1]) == ""


def test_a_missing_ca_file_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(Refusal, match="SSL_CERT_FILE"), open_client(URL, {}):
        pass
