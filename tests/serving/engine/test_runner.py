import random
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from serving.engine.runner import Runner
from serving.engine.scheduler import Scheduler
from serving.weights import ModelError
from tests.support.tiny_model import make_model

CPU = torch.device("cpu")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def run(runner, generations):
    """One more joins at each step."""
    scheduler, arriving = Scheduler(slots=8), list(generations)
    while not all(generation.over for generation in generations):
        if arriving:
            scheduler.waiting.append(arriving.pop(0))
        for generation, token in runner.step(scheduler.next_step()):
            generation.accept(token, runner.end_tokens)
    return [generation.new_tokens for generation in generations]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("gpt2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 16})],
)
def test_a_mixed_batch_gives_the_greedy_tokens_of_transformers(
    tmp_path, generation, device, model_type, options
):
    folder, rng = make_model(tmp_path, model_type, **options), random.Random(0)
    # The long prompt is read over several steps, and the long answer outgrows its first cache.
    work = [
        (rng.choices(range(256), k=length), new) for length, new in ((5, 140), (600, 9), (1, 20), (40, 3))
    ]
    reference = AutoModelForCausalLM.from_pretrained(folder)
    expected = [
        reference.generate(torch.tensor([prompt]), max_new_tokens=new, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        for prompt, new in work
    ]
    assert run(Runner(folder, torch.device(device)), [generation(*item) for item in work]) == expected


def test_a_seed_gives_the_same_sample_alone_and_in_a_batch(tiny_model, generation):
    runner = Runner(tiny_model, CPU)

    def sampled(seed):
        return generation([1, 2], 20, temperature=1, seed=seed)

    [alone] = run(runner, [sampled(7)])
    other, batched = run(runner, [sampled(8), sampled(7)])
    assert alone == batched != other


def test_the_narrowest_top_p_is_greedy(tiny_model, generation):
    greedy, narrow = run(Runner(tiny_model, CPU), [generation([1]), generation([1], temperature=2, top_p=0)])
    assert greedy == narrow


def test_penalties_lessen_repetition(tiny_model, generation):
    penalized = generation([1], 100, frequency_penalty=2, presence_penalty=2)
    plain, varied = run(Runner(tiny_model, CPU), [generation([1], 100), penalized])
    assert len(set(varied)) > len(set(plain))


def test_attention_that_the_engine_would_get_wrong_is_refused(tmp_path, generation):
    with pytest.raises(ModelError, match="cannot run"):
        run(Runner(make_model(tmp_path, "gemma2"), CPU), [generation([1])])


def test_a_model_is_not_loaded_into_memory_that_is_not_there(tiny_model, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(ModelError, match="GiB of memory"):
        Runner(tiny_model, CPU)
