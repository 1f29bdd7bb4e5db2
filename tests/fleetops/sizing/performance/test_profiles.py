import json
from dataclasses import asdict

import pytest

from fleetops.errors import Refusal
from fleetops.sizing.performance.profiles import document_of, parse_replica_model, read_profile
from fleetops.sizing.performance.replica_model import ReplicaModel

MODEL = ReplicaModel(0.01, 0.0001, 0.02, 500, 100, ((1, 1), (4, 1.3)), 4, ("It is taken to be so.",))


def benchmark(concurrency, slowdown=1.0, **more):
    """A result for a replica that takes 0.1 ms for a prompt token and 20 ms for an output token."""
    return {
        "model_id": "a/model",
        "num_prompts": 100,
        "completed": 100,
        "duration": 100 * 2.1 * slowdown / concurrency,
        "total_input_tokens": 100_000,
        "total_output_tokens": 10_000,
        "mean_ttft_ms": 120 * slowdown,
        "mean_tpot_ms": 20 * slowdown,
        "median_itl_ms": 20,
    } | more


@pytest.fixture
def read(tmp_path):
    def read(*documents, name="result.json", encoding="utf-8"):
        text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in documents)
        (tmp_path / name).write_text(text, encoding)
        return read_profile([tmp_path / name])

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_is_read_as_it_was_written(read, encoding):
    assert read(document_of(MODEL), encoding=encoding) == MODEL


def test_a_sweep_of_benchmarks_gives_the_token_times_and_the_slowdown(read):
    model = read(benchmark(1, replicas="1"), benchmark(8, 1.7, replicas="1"))
    assert (model.prompt_token_s, model.output_token_s) == pytest.approx((0.0001, 0.02))
    assert model.slowdown == ((1, 1), (8, 1.7))
    assert not any("No run" in each or "how many replicas" in each for each in model.assumptions)
    assert parse_replica_model(json.loads(json.dumps(asdict(model)))) == model


def test_one_busy_benchmark_names_what_had_to_be_assumed(read):
    model = read(benchmark(12, 1.5), name="h100-2-replicas.json")
    assert model.slowdown[-1][0] == 6
    assumed = " ".join(model.assumptions)
    assert "assumed to be 2, from the file's name" in assumed
    assert "No run had a request alone" in assumed
    assert "in a straight line" in assumed


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([""], "is empty"),
        (["time,count"], "is not JSON"),
        ([{"status": "success"}], "neither a profile nor a benchmark's result"),
        ([benchmark(1, completed=0)], "no request was completed"),
        ([benchmark(1, mean_tpot_ms=None)], "has no 'mean_tpot_ms'"),
        ([benchmark(1, duration="long")], "'long' for 'duration'"),
        ([benchmark(1), benchmark(2, model_id="another")], "different models"),
        ([document_of(MODEL), benchmark(1)], "Give it alone"),
        ([document_of(MODEL) | {"format": 2}], "not in format 1"),
        ([document_of(ReplicaModel(-1, 0, 1, 1, 1))], "negative"),
        ([document_of(ReplicaModel(0, 0, 0, 1, 1))], "takes no time"),
        ([document_of(ReplicaModel(1, 0, 0, 1, 1, ((1, 1), (2, 0.5))))], "'slowdown'"),
    ],
)
def test_an_invalid_file_is_refused_with_its_cause(read, documents, cause):
    with pytest.raises(Refusal, match=cause):
        read(*documents)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(Refusal, match=r"Cannot read .*absent\.json: No such file"):
        read_profile([tmp_path / "absent.json"])


def test_a_file_in_a_legacy_encoding_is_refused_with_the_remedy(read):
    with pytest.raises(Refusal, match="is not UTF-8 text"):
        read(json.dumps(benchmark(1, model_id="modèle"), ensure_ascii=False), encoding="cp1252")
