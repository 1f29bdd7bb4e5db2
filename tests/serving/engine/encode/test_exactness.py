"""Compares embeddings and labels with those of sentence-transformers and transformers' pipeline."""

import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import pipeline

from serving.api.parameters import EncodingParameters
from serving.engine.checkpoint import Checkpoint
from serving.engine.encode.encoder import Encoder
from serving.engine.encode.endpoints import Inputs
from serving.engine.encode.pooling import MODES
from serving.weights import ModelError, Task
from tests.support.engine import CPU, NEEDS_GPU, from_hub
from tests.support.tiny_model import make_model

TEXTS = [
    "A fine film.",
    "I want those two hours of my life back, and the price of the ticket.",
    "Naïve café owners in 東京 🙂",
    "Neither good nor bad",
    "The queue grew all morning and nobody noticed. " * 60,
]
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=NEEDS_GPU)]


def encoded(folder, task, device=CPU, given=TEXTS):
    checkpoint = Checkpoint(folder, device)
    encoder = Encoder(checkpoint, task)
    inputs = Inputs(checkpoint, encoder)
    return encoder.forward(inputs.encode(EncodingParameters(model="m", input=given, truncate=True)))


def assert_embeds_as_sentence_transformers(folder, device=CPU):
    ours = encoded(folder, Task.EMBED, device)
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(ours, theirs).min() >= 0.999
    torch.testing.assert_close(ours.norm(dim=1), theirs.norm(dim=1), rtol=0.02, atol=0)


def make_embedder(folder, mode, *, chats=False, **options):
    make_model(folder / "plain", "bert", auto="AutoModel", initializer_range=0.1)
    if not chats:
        (folder / "plain/chat_template.jinja").unlink()
    words = modules.Transformer(str(folder / "plain"), max_seq_length=100)
    words.tokenizer.pad_token = "~"
    SentenceTransformer(modules=[words, modules.Pooling(32, mode), modules.Dense(32, 16)], **options).save(
        str(folder / "whole"), create_model_card=False
    )
    return folder / "whole"


@pytest.mark.slow
def test_minilm_embeds_as_sentence_transformers_does():
    assert_embeds_as_sentence_transformers(from_hub("sentence-transformers/all-MiniLM-L6-v2", Task.EMBED))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_a_folder_is_pooled_as_it_declares(tmp_path, mode, device):
    folder = make_embedder(tmp_path, mode, prompts={"query": "Find: "}, default_prompt_name="query")
    assert_embeds_as_sentence_transformers(folder, device)


def test_a_module_that_the_engine_lacks_is_refused_not_skipped(tmp_path):
    file = make_embedder(tmp_path, "mean") / "modules.json"
    file.write_text(json.dumps([*json.loads(file.read_text()), {"path": "3_LSTM", "type": "models.LSTM"}]))
    with pytest.raises(ModelError, match="no LSTM module"):
        encoded(file.parent, Task.EMBED)


def test_a_model_that_wants_its_texts_in_a_chat_template_is_refused(tmp_path):
    with pytest.raises(ModelError, match="chat template"):
        encoded(make_embedder(tmp_path, "mean", chats=True), Task.EMBED)


def test_a_long_text_is_cut_to_the_positions_that_roberta_has(tmp_path):
    make_model(tmp_path, "roberta", auto="AutoModel", max_position_embeddings=66, pad_token_id=1)
    assert encoded(tmp_path, Task.EMBED).isfinite().all()


@pytest.mark.slow
def test_distilbert_gives_the_labels_of_transformers():
    folder = from_hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english", Task.CLASSIFY)
    theirs, ours = pipeline("text-classification", str(folder), device="cpu"), encoded(folder, Task.CLASSIFY)
    expected = theirs(TEXTS, truncation=True)
    assert [theirs.model.config.id2label[at] for at in ours.argmax(1).tolist()] == [
        e["label"] for e in expected
    ]
    assert ours.amax(1).tolist() == pytest.approx([each["score"] for each in expected], abs=0.005)


@pytest.mark.slow
def test_a_cross_encoder_scores_pairs_as_sentence_transformers_does():
    folder = from_hub("cross-encoder/ms-marco-MiniLM-L6-v2", Task.CLASSIFY)
    pairs = [["How many people live in Berlin?", each] for each in ("Berlin has 3.5 million.", *TEXTS[:2])]
    theirs = CrossEncoder(str(folder), device="cpu")
    expected = theirs.predict(pairs, activation_fn=torch.nn.Sigmoid()).tolist()
    for given in (pairs, [theirs.tokenizer(*pair)["input_ids"] for pair in pairs]):
        assert encoded(folder, Task.CLASSIFY, given=given)[:, 0].tolist() == pytest.approx(
            expected, abs=0.005
        )
