import json

import pytest

from fleetops.errors import Refusal
from fleetops.sizing.models import AdviceRun
from fleetops.sizing.performance.profiles import KIND
from tests.support import model_configs as models
from tests.support.commands import run
from tests.support.traffic import DAY, measure, midnight, swell


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Two minutes of 8 requests a second, two models, and the profile of a replica with 16 slots."""
    monkeypatch.chdir(tmp_path)
    write_traffic(tmp_path, [8] * 2)
    for name, config in (("small", models.LLAMA_8B), ("large", models.LLAMA_70B)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    pace = {"fixed_s": 0, "prompt_token_s": 1e-4, "output_token_s": 0.02, "slowdown": [[1, 1], [16, 1.5]]}
    pace |= {"prompt_tokens": 1000, "output_tokens": 100, "slots": 16}
    (tmp_path / "old.json").write_text(json.dumps({"kind": KIND, "format": 1, "pace": pace}))


def write_traffic(folder, rates):
    rows = [f"2026-03-01T00:{at:02}Z,{60 * rate:.0f},1000,100" for at, rate in enumerate(rates)]
    (folder / "t.csv").write_text("\n".join(["time,requests,mean_prompt_tokens,mean_output_tokens", *rows]))


def compare(flags, subject="t.csv"):
    document = json.loads(run(f"advise {subject} --json {flags}"))
    return document, {each["name"]: each for each in document["kinds"]}


def test_one_gpu_gives_ordinary_advice_that_is_labelled_and_predicts_nothing():
    *_, line = (output := run("advise t.csv --model large --gpu H100 --gpus 4")).splitlines()
    assert "\nReplica: an estimate" in output
    assert "large fits on 4 x H100-SXM" in output
    assert "--fixed=1" in line
    assert "--expect" not in line


def test_a_model_that_does_not_fit_its_one_gpu_is_refused():
    with pytest.raises(Refusal, match=r"large does not fit on L40S: .* It fits on 4"):
        run("advise t.csv --model large --gpu L40S")


@pytest.mark.slow
def test_each_kind_is_sized_for_the_same_traffic_and_the_cheapest_is_named():
    gpus = "--gpu H100,price=1 --gpu L40S,price=2,cold-start=3m --gpu T4 --gpu L4,name=slow"
    document, kinds = compare(f"--model small {gpus} --compare old.json,price=2,slots=8 --token-target 50ms")
    assert list(kinds) == ["old", "H100-SXM", "L40S", "T4", "slow"]
    assert document["cheapest"] == "H100-SXM"
    assert document["sentence"].startswith("H100-SXM is the cheapest, with 1 replica, at 730.00 a month.")
    assert "was not measured" in document["sentence"]
    assert kinds["H100-SXM"]["costs"]["per_million_tokens"] == pytest.approx(1e6 / (3600 * 8 * 1100), rel=0.1)
    assert [kinds[name]["basis"] for name in ("old", "L40S")] == ["measured", "estimated"]
    assert kinds["old"]["advice"]["system"]["slots"] == 8
    assert kinds["L40S"]["advice"]["system"]["cold_starts_s"] == [180]
    low, high = kinds["L40S"]["monthly_cost_range"]
    assert 2 * 730 <= low < high == kinds["L40S"]["costs"]["a_month"]
    assert low / (2 * 730) == pytest.approx(round(low / (2 * 730)))
    assert (kinds["T4"]["fits"], kinds["T4"]["advice"]) == (False, None)
    assert kinds["slow"]["fits"]
    assert "token target of 50 ms" in kinds["slow"]["problem"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu L40S,price=1 --gpu L40S,price=1.01,name=other --token-target 50ms", "No kind is clearly"),
        ("--gpu H100,price=1 --gpu H200,price=2 --gpu B200", "cheapest of those with a price"),
        ("--gpu H100,price=1 --gpu H200", "cannot be compared. Give a price for H200"),
        ("--gpu L4,price=1 --gpu T4,price=1 --max-replicas 1", "No kind of replica keeps the targets"),
        ("--gpu T4,price=1 --gpu V100,price=1", "No kind of replica keeps the targets"),
        ("--compare current,price=0.01 --gpu H100", "does not tell the speed of current"),
    ],
)
def test_no_kind_is_called_the_cheapest_without_grounds(flags, words):
    document, kinds = compare(f"--model small {flags}")
    assert document["cheapest"] is None
    assert words in document["sentence"]
    assert all(each["costs"] is None for each in kinds.values() if each["price"] is None)


@pytest.mark.slow
def test_an_autoscaled_plan_has_a_range_of_replica_hours(tmp_path):
    write_traffic(tmp_path, swell(0.02, 0.8, 60))
    _, kinds = compare(
        "--cycle 1h --cold-start 5s --queue-target 45s --model small --gpu L4,slots=1 --gpu T4"
    )
    low, high = kinds["L4"]["replica_hours_range"]
    assert kinds["L4"]["advice"]["recommended"] != "fixed"
    assert 0.6 * high < low < high


@pytest.mark.slow
def test_a_fleet_is_compared_at_its_own_price_and_nothing_is_stored(make_fleet):
    measure(make_fleet("chat", cycle_s=3600, price=4, currency="EUR"), midnight(0) - DAY / 4, [1] * 6)
    document, kinds = compare("--model small --compare current --gpu H100,price=1", "chat")
    assert [each["price"] for each in kinds.values()] == [4, 1]
    assert kinds["current"]["basis"] == "measured"
    assert "EUR a month" in document["sentence"]
    assert not AdviceRun.objects.exists()


def test_a_gpus_figures_can_be_given_or_changed():
    def replica(gpu):
        return json.loads(run(f"advise t.csv --json --scale 0.1 --model small --gpu {gpu}"))["replica"]

    assert replica("Mine,memory=79.18GiB,bandwidth=3350,tflops=989")["step_s"] == replica("H100")["step_s"]
    assert replica("4090,memory=48GiB")["kv_tokens"] > 4 * replica("4090")["kv_tokens"]


@pytest.mark.slow
def test_the_report_has_the_table_and_a_chart_and_names_stay_text(tmp_path, browser):
    flags = "--model small --gpu 'H100,price=3,name=<b>big</b>' --gpu L40S,price=1 --gpu T4 --report r.html"
    *_, sentence = (output := run(f"advise t.csv {flags}")).splitlines()
    assert "does not fit" in next(line for line in output.splitlines() if line.startswith("T4 "))
    page = browser.new_page(viewport={"width": 360, "height": 640})
    page.goto((tmp_path / "r.html").as_uri())
    assert page.locator(".lede").inner_text() == sentence
    assert page.locator(".plans th[scope=row]").all_inner_texts() == ["<b>big</b>", "L40S", "T4"]
    assert page.locator("figure rect.estimated").count() == 2
    assert page.locator(".wide").evaluate("table => table.scrollWidth <= table.clientWidth")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu H100", "needs --model"),
        ("--model small", "--model is for an estimate, which needs a GPU"),
        ("--model small --gpu H1000", "Choose one of T4"),
        ("--model small --gpu Mine,memory=48GiB", "Or give its memory"),
        ("--model small --gpu H100,gpus=9", "gpus is wrong: '9' is not a whole number from 1 to 8"),
        ("--model small --gpu H100,price=nan", "price is wrong"),
        ("--model small --gpu H100,memory=80", "not a size from 1GiB"),
        ("--model small --gpu H100,3.2", "'3.2' is not a setting"),
        ("--model small --gpu H100,price=1,price=2", "price is given twice"),
        ("--model small --gpu H100 --gpu h100", "2 kinds of replica are named H100-SXM"),
        ("--model small --gpu H100 --gpu L4 --price 2", "--price is for one kind"),
        ("--model small --gpu H100 --profile old.json", "add --compare current"),
        ("--compare old.json", "at least two kinds"),
        ("--compare old.json,gpus=2 --compare current", "gpus= is for an estimate"),
        ("--compare gone.json --compare current", "Cannot read gone.json"),
        (" --gpu T4" * 13, "At most 12"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, message):
    with pytest.raises(Refusal, match=message):
        run(f"advise t.csv {flags}")
