import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from serving.engine.checkpoint import Checkpoint
from serving.engine.generate.generator import Generator
from serving.engine.generate.prompts import Prompts
from serving.system.host import Host
from serving.weights import ModelError
from tests.support.engine import CPU, generation, generator_for, run
from tests.support.tiny_model import make_model

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def change_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_a_models_own_code_runs_only_if_the_fleet_trusts_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = make_model(tmp_path / "model"), tmp_path / "ran"
    expected = run(generator_for(folder), [generation([1])])
    (folder / "own.py").write_text(OWN_CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    change_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(ModelError, match="--trust-remote-code"):
        generator_for(folder)
    assert not ran.exists()
    trusting = Generator(Checkpoint(folder, CPU, trust_remote_code=True), slots=1)
    assert (run(trusting, [generation([1])]), ran.exists()) == (expected, True)


def test_weights_in_several_files_load_like_one(tmp_path, tiny_model):
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert run(generator_for(tmp_path), [generation([1])]) == run(
        generator_for(tiny_model), [generation([1])]
    )


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_weights_that_are_cut_short_or_incomplete_are_refused_with_the_cause(tmp_path, model_type):
    file = make_model(tmp_path, model_type) / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if ".1.mlp" not in name}, file)
    with pytest.raises(ModelError, match=r"The weights lack .*\.1\.mlp"):
        generator_for(tmp_path)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError, match="is damaged"):
        generator_for(tmp_path)


def test_a_config_of_another_model_is_refused(tmp_path):
    change_config(make_model(tmp_path), intermediate_size=65)
    with pytest.raises(ModelError, match=r"has the shape \[64, 32\], and config.json makes it \[65, 32\]"):
        generator_for(tmp_path)


def test_a_model_is_not_loaded_into_memory_that_is_not_there(tiny_model, monkeypatch):
    monkeypatch.setattr(Host, "memory", lambda host: (2**34, 2**20))
    with pytest.raises(ModelError, match="of memory, and 1 MiB is free"):
        generator_for(tiny_model)


def test_replicas_divide_the_cores(tiny_model, monkeypatch):
    monkeypatch.setattr(Host, "cores", lambda host: 8)
    assert [generator_for(tiny_model, replicas=count).threads for count in (1, 3, 20)] == [8, 2, 1]


def test_weights_with_more_layers_than_the_config_are_refused(tmp_path):
    change_config(make_model(tmp_path), num_hidden_layers=1)
    with pytest.raises(ModelError, match="more layers"):
        generator_for(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("tokenizer.json", "{}", "tokenizer files"), ("chat_template.jinja", "{% if %}", "chat template")],
)
def test_a_damaged_tokenizer_or_template_is_named_at_the_start(tmp_path, name, content, cause):
    (make_model(tmp_path) / name).write_text(content)
    with pytest.raises(ModelError, match=cause):
        Prompts(Checkpoint(tmp_path, CPU))
