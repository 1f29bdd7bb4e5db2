import json

import pytest

from serving.weights import ModelError, ModelSource, Task, folder_of, obtain

CAUSAL = json.dumps({"architectures": ["LlamaForCausalLM"]})


def test_a_folder_is_pinned_by_its_absolute_path(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    assert obtain("tiny").location == str(tiny_model.resolve())


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{"}, "Cannot read config.json"),
        ({"config.json": "[]"}, "Cannot read config.json"),
        ({"config.json": json.dumps({"architectures": ["BertModel"]})}, "is a BertModel"),
        ({"config.json": CAUSAL, "pytorch_model.bin": ""}, "has no model.safetensors"),
        ({"config.json": CAUSAL, "model.safetensors": ""}, "has no tokenizer"),
        (
            {"config.json": CAUSAL, "model.safetensors": "cut", "vocab.txt": ""},
            "safetensors of .* is damaged",
        ),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused_with_the_cause(tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ModelError, match=cause):
        obtain(str(tmp_path))


def test_a_model_of_another_task_is_refused_with_the_task_that_suits_it(tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["BertForSequenceClassification"]}))
    with pytest.raises(ModelError, match="try --task classify"):
        obtain(str(tmp_path))
    with pytest.raises(ModelError, match="is a LlamaForCausalLM, and --task classify needs"):
        obtain(str(tiny_model), Task.CLASSIFY)


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        obtain(str(tmp_path / "missing"))
    with pytest.raises(ModelError, match="is gone"):
        folder_of(ModelSource(str(tmp_path / "missing")))
