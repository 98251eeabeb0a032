"""Every field of an outside file is applied, known to change nothing, or named."""

import json
import shutil
import warnings

import numpy as np
import pytest

import llamacy
from llamacy import Context, LoRA, Model, Sampling, Trainer
from llamacy.cli import main

from fuzz.samples import write_peft
from reference import tiny
from reference.checkpoints import change_config, save_random_model, transformers
from reference.decoders import DECODERS
from reference.encoders import ENCODER_SIZES, ENCODERS, T5S
from support import SMOL

ALL = DECODERS | T5S | {k: v | ENCODER_SIZES | {"kind": ""} for k, v in ENCODERS.items()}


def quietly(call):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return call()


@pytest.mark.parametrize("name", ALL)
def test_all_that_transformers_writes_is_known(tmp_path, name):
    save_random_model(tmp_path, **ALL[name])
    quietly(lambda: Model(tmp_path))


@pytest.fixture(scope="module")
def whole_folder(minilm_folder, tmp_path_factory):
    """A sentence-transformers folder that has every kind of settings file."""
    library = pytest.importorskip("sentence_transformers")
    folder = save_random_model(tmp_path_factory.mktemp("bert"), "bert", kind="", vocab_size=30522)
    transformers.AutoTokenizer.from_pretrained(minilm_folder).save_pretrained(folder)
    parts = library.sentence_transformer.modules
    modules = parts.Transformer(str(folder)), parts.Pooling(72), parts.Dense(72, 8)
    whole = tmp_path_factory.mktemp("whole")
    library.SentenceTransformer(modules=[*modules, parts.Normalize()]).save(str(whole))
    shutil.copy(minilm_folder / "special_tokens_map.json", whole)
    transformers.GenerationConfig(do_sample=True, top_k=3).save_pretrained(whole)
    (whole / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    change_config(whole, head_dim=..., num_key_value_heads=...)
    quietly(lambda: Model(whole).tokenizer)
    return whole


def add_field(path, *inside):
    whole = part = json.loads(path.read_text())
    for key in inside:
        part = part[key]
    part["quite_new"] = 3
    path.write_text(json.dumps(whole))


@pytest.mark.parametrize(
    "place",
    [
        ["config.json"],
        ["generation_config.json"],
        ["tokenizer.json"],
        ["tokenizer.json", "model"],
        ["tokenizer_config.json"],
        ["special_tokens_map.json"],
        ["chat_template.json"],
        ["modules.json", 1],
        ["sentence_bert_config.json"],
        ["config_sentence_transformers.json"],
        ["1_Pooling/config.json"],
        ["2_Dense/config.json"],
        ["3_Normalize/config.json"],
    ],
    ids=str,
)
def test_an_unknown_field_of_a_folder_is_named_once_on_each_opening(whole_folder, tmp_path, place):
    folder = shutil.copytree(whole_folder, tmp_path / "model")
    add_field(folder / place[0], *place[1:])
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"quite_new in .*{place[0]}") as caught:
            llamacy.embed(Model(folder), "a")
        assert len(caught) == 1


def test_an_unknown_field_within_the_rope_settings(tmp_path):
    add_field(save_random_model(tmp_path) / "config.json", "rope_parameters")
    with pytest.warns(UserWarning, match=r"rope_parameters\.quite_new in config"):
        Model(tmp_path)
    with pytest.warns(UserWarning, match="quite_new"):
        assert main(["convert", str(tmp_path), str(tmp_path / "out.gguf")]) == 0


@pytest.mark.parametrize(
    "key", ["tokenizer.ggml.quite_new", "general.sampling.mirostat", "general.new", "new"]
)
def test_an_unknown_key_of_a_gguf_file(tmp_path, key):
    with pytest.warns(UserWarning, match=f"does not apply {key}$"):
        Model(tiny.write_llama(tmp_path / "m.gguf", metadata={key: 3}))


def test_an_unknown_field_of_an_adapter_or_a_training_row(model, tmp_path):
    write_peft(tmp_path / "peft")
    quietly(lambda: LoRA.load(model, tmp_path / "peft").save(tmp_path / "lora.gguf"))
    quietly(lambda: LoRA.load(model, tmp_path / "lora.gguf"))
    add_field(tmp_path / "peft" / "adapter_config.json")
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.quite_new": 3}
    a, b = tiny.lora_factors({"": (40, 72)})[""]
    factors = {"blk.0.attn_k.weight.lora_a": a, "blk.0.attn_k.weight.lora_b": b}
    control = {"general.architecture": "controlvector", "controlvector.quite_new": 3}
    directions = {"direction.1": np.ones(72, "f4")}
    for call in (
        lambda: LoRA.load(model, tmp_path / "peft"),
        lambda: LoRA.load(model, tiny.write(tmp_path / "a.gguf", metadata, factors)),
        lambda: Context(model).set_control_vector(tiny.write(tmp_path / "c", control, directions)),
        lambda: Trainer(model).evaluate([{"text": "ab", "quite_new": 3}]),
    ):
        with pytest.warns(UserWarning, match="quite_new"):
            call()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.5, "num_beams": 1, "max_new_tokens": 9}, {}),
        (
            {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1},
            {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1},
        ),
        (
            {"repetition_penalty": 1.3, "suppress_tokens": [4]},
            {"repeat_penalty": 1.3, "repeat_last_n": -1, "logit_bias": {4: -np.inf}},
        ),
    ],
)
def test_the_publishers_sampling(tmp_path, given, expected):
    (save_random_model(tmp_path) / "generation_config.json").write_text(json.dumps(given))
    model = quietly(lambda: Model(tmp_path))
    model.save(tmp_path / "saved.gguf")
    assert model.sampling == Model(tmp_path / "saved.gguf").sampling == Sampling(**expected)


def test_sampling_that_we_lack_is_named(tmp_path):
    save_random_model(tmp_path)
    transformers.GenerationConfig(num_beams=4, no_repeat_ngram_size=3).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no_repeat_ngram_size in gen.*num_beams in gen"):
        Model(tmp_path)


def test_a_token_classifier_is_not_taken_for_one_of_whole_texts(tmp_path):
    options = ENCODERS["bert"] | ENCODER_SIZES
    save_random_model(tmp_path, kind="ForSequenceClassification", num_labels=1, **options)
    change_config(tmp_path, architectures=["BertForTokenClassification"])
    model = Model(tmp_path)
    assert Context(model).pooling == "none"
    assert llamacy.classify_tokens(model, [[3, 4, 5]])[0].probabilities.shape == (3, 1)
    with pytest.raises(llamacy.UnsupportedError, match="classify_tokens"):
        llamacy.classify(model, [[3, 4, 5]])


def test_published_models_open_quietly(smol_folder, minilm_folder):
    quietly(lambda: (Model(SMOL, quantize="q8_0").tokenizer, Model(minilm_folder).tokenizer))


def test_an_adapter_beside_whole_weights_is_named(tmp_path):
    quietly(lambda: Model(save_random_model(tmp_path)))
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="the adapter of adapter_config.json"):
        Model(tmp_path)


def test_an_embedder_that_uses_its_chat_template_is_refused(whole_folder, tmp_path):
    path = shutil.copytree(whole_folder, tmp_path / "copy") / "sentence_bert_config.json"
    config = json.loads(path.read_text())
    config["modality_config"]["message"] = config["modality_config"]["text"] | {"format": "flat"}
    path.write_text(json.dumps(config))
    with pytest.raises(llamacy.UnsupportedError, match="through the chat template"):
        Model(path.parent)
