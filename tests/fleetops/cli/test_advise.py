import json
import shlex

import pytest
from django.core.management import CommandError
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.sizing.loadgen.site_fleet import store as store_profile
from fleetops.sizing.performance.engine_model import EngineModel
from fleetops.sizing.shapes.publisher import publish_shapes
from fleetops.sizing.traffic.store import store
from tests.support.commands import run
from tests.support.traffic import DAY, measure, midnight, rates, swell


@pytest.fixture
def traffic(tmp_path):
    rows = [
        f"2026-03-01T{at // 60:02}:{at % 60:02}Z,{60 * rate:.0f}" for at, rate in enumerate(swell(1, 12, 120))
    ]
    (path := tmp_path / "<b>traffic.csv").write_text("\n".join(["time,requests", *rows]))
    return path


@pytest.mark.slow
def test_a_file_needs_no_site_and_its_report_nothing_else(site, traffic, browser):
    flags = (
        "--cycle",
        "2h",
        "--present",
        "20",
        "--token-target",
        "90ms",
        "--first-token-target",
        "3s",
        "--report",
        "report.html",
    )
    first, *_, sentence, _, reach, _, line = site.run("advise", str(traffic), *flags).splitlines()
    assert first.startswith("Read <b>traffic.csv as a table: 36,650 requests over 2 h")
    assert "no prediction to sign" in reach
    assert "--expect" not in line
    assert sentence.startswith("Autoscale between")
    assert line.startswith("fleetops decide FLEET --floor=")
    assert not site.home.exists()
    page, fetched = browser.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((site.folder / "report.html").as_uri())
    assert len(fetched) == 1
    assert page.locator("h1").inner_text() == traffic.name
    assert page.locator(".lede").inner_text() == sentence
    assert page.locator("figure svg path").count() >= 8
    assert page.get_by_role("region", name="The plans compared").locator("tr").count() == 5
    fits = "all => all.every(each => each.scrollWidth <= each.clientWidth)"
    assert page.locator(".wide").evaluate_all(fits)
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.locator(".wide").evaluate_all(fits)


@pytest.mark.slow
def test_a_fleets_advice_ends_in_a_line_that_decides_with_evidence_and_a_prediction(make_fleet):
    fleet = make_fleet("chat", cycle_s=3600)
    measure(fleet, midnight(0) - DAY / 4, [1] * 180, ready=1, concurrency=2)
    publish_shapes(fleet, timezone.now())
    advice = json.loads(run("advise chat --json --cycles 35"))
    assert advice["system"]["slots"] == 8
    assert advice["options"][0] | {"plan": "present", "floor": 2} == advice["options"][0]
    assert advice["options"][1]["mean_latency_s"] == pytest.approx(2.1, abs=0.1)
    words = shlex.split(advice["decide"])
    run(shlex.join(words[words.index("decide") :]))
    body = fleet.latest_decision().entry.content
    assert body["size"] == {"floor": 1, "ceiling": 1}
    assert body["prediction"] == {"text": "", "replicas": 1, "within_percent": 99.9, "advice": advice["id"]}
    assert set(body["cites"]) > set(fleet.shapes.values_list("entry_id", flat=True)) != set()
    assert body["rejected"]


@pytest.mark.slow
def test_a_new_fleet_is_advised_on_old_imports_with_its_profile_until_it_is_reconfigured(admin, make_fleet):
    fleet = make_fleet("chat", cycle_s=3600)
    store(fleet, rates([1] * 6, start=midnight(400)))
    store_profile(fleet, EngineModel(0.1, prompt_tokens=10, output_tokens=10))
    assert "from measurements. A mean request takes 1 s" in run("advise chat")
    configure(admin, fleet, FleetSettings(slots=4))
    assert "from measurements" in run("advise chat")
    configure(admin, fleet, FleetSettings(model_name="another"))
    assert "a stand-in" in run("advise chat")


def test_advice_on_a_fleet_needs_a_grant(fleet, make_user):
    make_user("client", Scope.INFER)
    with pytest.raises(Denied):
        run("advise chat --as client")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("chat", "has had no traffic"),
        ("chta", "no file and no fleet named chta"),
        ("chat --present 3-5", "the one number of replicas"),
        ("chat --routing random", "--routing is for replicas that something else runs"),
        ("chat --hpa waiting=5", "--hpa is for replicas that something else runs"),
        ("chat --time-zone UTC", "--time-zone is for files"),
        ("{traffic} --present 5-2", "a floor and a ceiling like 2-6"),
        ("{traffic} --report /no/such/report.html", "no such folder"),
        ("{traffic} --report {traffic}", "would overwrite"),
        ("{traffic} --max-replicas 0", "--max-replicas goes from 1"),
        ("{traffic} --routing fastest", "invalid choice"),
        ("{traffic} --hpa cpu=80%", "The metrics: waiting"),
        ("{traffic} --hpa kv-cache=80%", "needs the cache.s size"),
        ("{traffic} --kv-tokens 0", "--kv-tokens goes from 16"),
        ("{traffic} --reserved-price 1", "Give that with --price"),
        ("{traffic} --price 2 --reserved-price -1", "--reserved-price goes from 0"),
        ("{traffic} --first-token-target soon", "--first-token-target"),
        ("{traffic} --token-target 3h", "--token-target goes from"),
        ("{traffic} --token-target 50ms --service-time 2s", "needs a replica's times by token"),
    ],
)
def test_a_mistake_is_named(fleet, traffic, arguments, error):
    with pytest.raises((Refusal, CommandError), match=error):
        run("advise " + arguments.format(traffic=shlex.quote(str(traffic))))
