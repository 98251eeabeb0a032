"""Files as transformers, sentence-transformers, PEFT and Ollama really save them."""

import json
import shutil
import sys

import gguf
import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, LoRA, Model

from fuzz.requests import random_lora
from reference import families, tiny
from reference.checkpoints import (
    as_batch,
    save_random_model,
    their_logits,
    their_model,
    torch,
)
from reference.decoders import DECODERS, YARN
from support import all_logits, assert_close, assert_same_bits, some_tokens

peft = pytest.importorskip("peft")
TOKENS = some_tokens(40, 211)


def rewritten(path, metadata=(), rename=str, tensors=()):
    """Copies a GGUF file with other keys, where None drops one, and with other tensors."""
    reader = gguf.GGUFReader(path)
    old = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    own = {rename(each.name): (each.data, each.tensor_type.name) for each in reader.tensors}
    return tiny.write(path.with_name("rewritten"), old | dict(metadata), own | dict(tensors))


def adapted_logits(model, lora):
    context = Context(model, kv_type="f32")
    context.set_lora(lora if isinstance(lora, LoRA) else LoRA.load(model, lora))
    return context.decode(Batch(TOKENS, output="all")).logits


# ---- Weights ----


@pytest.mark.parametrize("form", ["zip", "old", "bfloat16", "shards"])
def test_pytorchs_pickles(tmp_path, form, monkeypatch):
    dtype = torch.bfloat16 if form == "bfloat16" else torch.float32
    save_random_model(tmp_path, dtype=dtype, tie_word_embeddings=True)
    expected = all_logits(Model(tmp_path), TOKENS)
    weights = {name: x.to(dtype) for name, x in their_model(tmp_path).state_dict().items()}
    (tmp_path / "model.safetensors").unlink()
    files = {name: f"{len(name) % 2}.bin" for name in weights}
    if form == "shards":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        files = dict.fromkeys(weights, "pytorch_model.bin")
    for file in set(files.values()):
        own = {name: x for name, x in weights.items() if files[name] == file}
        torch.save(own, tmp_path / file, _use_new_zipfile_serialization=form != "old")
    assert_same_bits(all_logits(Model(tmp_path), TOKENS), expected)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(llamacy.UnsupportedError, match="install torch"):
        Model(tmp_path, quantize="f16")


def test_a_pickle_that_holds_more_than_tensors_is_refused(tmp_path):
    (save_random_model(tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(llamacy.ModelFileError, match="more than tensors"):
        Model(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen3moe"])
def test_the_scales_beside_nvfp4_weights(tmp_path, family):
    path = families.write_family(tmp_path / "m.gguf", family, "F32")
    scales, multiplied = {}, {}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.name.startswith("blk.") and tensor.data.ndim > 1 and "_inp" not in tensor.name:
            stem = tensor.name.removesuffix("weight")
            scale = 1 + tiny.floats(stem, len(tensor.data) if tensor.data.ndim == 3 else 1) / 4
            scales |= {f"{stem}scale": scale, f"{stem}input_scale": 9 * scale}
            multiplied[tensor.name] = (tensor.data.T * scale).T.copy()
    expected = all_logits(Model(rewritten(path, tensors=multiplied)), TOKENS, kv_type="f32")
    assert_close(
        all_logits(Model(rewritten(path, tensors=scales)), TOKENS, kv_type="f32"), expected, 1e-4
    )


def test_gpt_oss_keeps_its_mxfp4_when_the_rest_is_quantised(tmp_path):
    original = Model(path := families.write_family(tmp_path / "m.gguf", "gpt-oss", "MXFP4"))
    name = "blk.0.ffn_up_exps.weight"
    assert_same_bits(Model(path, quantize="q4_0").tensor(name), original.tensor(name))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "qwen3.rope.scaling.yarn_attn_factor", 1 / (1 + 0.1 * np.log(8))),
        ("olmo3", "olmo2.rope.scaling.yarn_attn_factor", 1 + 0.1 * np.log(8)),
        ("olmo3", "olmo2.rope.scaling.attn_factor", 1 + 0.1 * np.log(8)),
    ],
)
def test_yarns_magnitude_as_llama_cpps_converters_have_written_it(tmp_path, name, key, value):
    save_random_model(tmp_path, **{"rope_parameters": YARN} | DECODERS[name])
    Model(tmp_path).save(tmp_path / "m.gguf")
    model = Model(rewritten(tmp_path / "m.gguf", {key: float(value)}))
    assert_close(all_logits(model, TOKENS, kv_type="f32"), their_logits(tmp_path, TOKENS), 1e-4)
    if "yarn_" in key:
        with pytest.warns(UserWarning, match="yarn_attn_factor = 3 is not applied"):
            Model(rewritten(tmp_path / "m.gguf", {key: 3.0}))


# ---- Ollama ----


def test_ollamas_gemma_3(tmp_path):
    settings = {"context_length": 131072, "attention__layer_norm_rms_epsilon": 1e-6}
    path = families.write_family(
        tmp_path / "m.gguf", "gemma3", rope__freq_base_swa=300.0, **settings
    )
    tokens = tiny.vocabulary()
    changes = {
        "attention.layer_norm_rms_epsilon": None,
        **dict.fromkeys(("rope.freq_base", "rope.freq_base_swa", "rope.scaling.factor")),
        "rope.global.freq_base": 5000.0,
        "rope.local.freq_base": 300.0,
        "vision.block_count": 27,
        "mm.tokens_per_image": 256,
    }
    metadata = {f"gemma3.{key}": value for key, value in changes.items()} | {
        "tokenizer.ggml.tokens": [*tokens["tokenizer.ggml.tokens"], "<image_soft_token>"],
        "tokenizer.ggml.token_type": [*tokens["tokenizer.ggml.token_type"], 3],
        "tokenizer.ggml.add_padding_token": False,
    }
    others = dict.fromkeys(("v.patch_embedding.weight", "mm.norm.weight"), np.ones(3, "f4"))
    blob = rewritten(path, metadata, tensors=others)
    for quantize in (None, "f16"):
        ours, plain = Model(blob, quantize=quantize), Model(path, quantize=quantize)
        assert_same_bits(all_logits(ours, TOKENS), all_logits(plain, TOKENS))
        assert ours.tokenizer.encode("a").tolist() == [97]


@pytest.mark.parametrize("family", ["gpt-oss", "qwen35moe", "lfm2"])
def test_ollamas_other_names(tmp_path, family):
    yarn = {"rope__scaling__type": "yarn", "rope__scaling__factor": 4.0}
    path = families.write_family(tmp_path / "m.gguf", family, **yarn if family == "gpt-oss" else {})
    plain, metadata = Model(path), {}
    names = {"ssm_dt.bias": "ssm_dt", "token_embd_norm": "output_norm"}
    if family == "gpt-oss":
        names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
        own = {k: v for k, v in plain.metadata.items() if k.startswith("gpt-oss.")}
        metadata = dict.fromkeys(own) | {k.replace("-", ""): v for k, v in own.items()}
        metadata |= {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None}
    elif family == "qwen35moe":
        more = {"ssm.v_head_reordered": True, "image_token_id": 5, "rope.mrope_interleaved": True}
        more["attention.head_count_kv"] = [0, 2, 0]
        metadata = {f"qwen35moe.{key}": value for key, value in more.items()}

    def rename(name):
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        return name

    Model(rewritten(path, metadata, rename)).save(tmp_path / "saved.gguf")
    assert_same_bits(all_logits(Model(tmp_path / "saved.gguf"), TOKENS), all_logits(plain, TOKENS))


# ---- sentence-transformers ----


@pytest.fixture(scope="module")
def sentence_folder(minilm_folder, tmp_path_factory):
    library = pytest.importorskip("sentence_transformers")
    folder, parts = tmp_path_factory.mktemp("dense"), library.sentence_transformer.modules
    first, pooling, _ = library.SentenceTransformer(str(minilm_folder), device="cpu")
    dense = parts.Dense(384, 90), parts.Dense(90, 50, bias=False, activation_function=None)
    prompts = {"query": "Question: ", "passage": "Text: "}
    theirs = library.SentenceTransformer(
        modules=[first, pooling, *dense], prompts=prompts, default_prompt_name="passage"
    )
    theirs.truncate_dim = 40
    theirs.save(str(folder))
    return folder, theirs


@pytest.mark.parametrize(
    "options", [{}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "A: ", "dimensions": 50}]
)
def test_dense_layers_prompts_and_dimensions(sentence_folder, options, tmp_path):
    (folder, theirs), texts = sentence_folder, ["a quiet harbour", "Why? " * 300]
    Model(folder).save(tmp_path / "saved.gguf")
    given = {key.replace("dimensions", "truncate_dim"): value for key, value in options.items()}
    for source, normalize in ((folder, False), (tmp_path / "saved.gguf", True)):
        ours = llamacy.embed(Model(source), texts, truncate=True, normalize=normalize, **options)
        assert_close(ours, theirs.encode(texts, normalize_embeddings=normalize, **given), 1e-4)
    assert_same_bits(llamacy.embed(Model(folder), texts[0], **options), ours[0])


def test_what_embed_cannot_do_as_sentence_transformers_does_is_said(sentence_folder, tmp_path):
    model = Model(sentence_folder[0])
    with pytest.warns(UserWarning, match="256 tokens.*truncate=True"):
        llamacy.embed(model, "word " * 300)
    with pytest.raises(ValueError, match=r"no prompt named 'title'.*query"):
        llamacy.embed(model, "a", prompt_name="title")
    with pytest.raises(ValueError, match="from 1 to 50"):
        llamacy.embed(model, "a", dimensions=51)
    folder = shutil.copytree(sentence_folder[0], tmp_path / "model")
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    with pytest.raises(llamacy.UnsupportedError, match="include_prompt"):
        llamacy.embed(Model(folder), "a")


# ---- PEFT ----


def save_adapter(network, folder, **options):
    tuned = peft.get_peft_model(network, peft.LoraConfig(r=3, lora_alpha=2, **options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    tuned.save_pretrained(folder, safe_serialization="ensure_weight_tying" not in options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {
            "target_modules": ["q_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ],
    ids=str,
)
def test_the_whole_matrices_of_an_adapter(tmp_path, options, tied):
    base = save_random_model(tmp_path / "base", tie_word_embeddings=tied)
    network = their_model(base)
    network.model.embed_tokens.weight.data[TOKENS[3]] = network.lm_head.weight.data[7] = 0.3
    save_adapter(network, tmp_path, **options)
    theirs = peft.PeftModel.from_pretrained(their_model(base), tmp_path).requires_grad_(False)
    expected = theirs(as_batch(TOKENS)).logits[0].numpy()
    assert_close(adapted_logits(Model(base), tmp_path), expected, 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("quantize", ["f16", "q8_0", "q4_0"])
def test_an_unchanged_copy_adds_nothing_to_a_quantised_model(tmp_path, quantize):
    base = save_random_model(tmp_path / "base", hidden_size=96)
    save_adapter(their_model(base), tmp_path, target_modules=["embed_tokens"])
    assert "1 matrices, rank 3" in repr(LoRA.load(Model(base, quantize=quantize), tmp_path))


def test_an_adapter_on_a_vision_tower_too(tmp_path):
    text = DECODERS["gemma3"] | {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 100}
    del text["final_logit_softcapping"]
    vision = dict.fromkeys(("hidden_size", "intermediate_size"), 24) | {"num_hidden_layers": 1}
    base = save_random_model(tmp_path / "base", "gemma3", text_config=text, vision_config=vision)
    save_adapter(their_model(base), tmp_path, target_modules=["q_proj", "fc1"])
    theirs = peft.PeftModel.from_pretrained(their_model(base), tmp_path).requires_grad_(False)
    expected = theirs(as_batch(TOKENS)).logits[0].numpy()
    assert_close(adapted_logits(Model(base), tmp_path), expected, 1e-4)


@pytest.mark.parametrize(
    "option", [{"init_lora_weights": "astra"}, {"kasa_config": {"beta": 1}}], ids=str
)
def test_an_adapter_that_changed_its_base_is_refused(tmp_path, option):
    base = save_random_model(tmp_path / "base")
    save_adapter(their_model(base), tmp_path, target_modules=["q_proj"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | option))
    with pytest.raises(llamacy.UnsupportedError, match=next(iter(option))):
        LoRA.load(Model(base), tmp_path)
    with pytest.raises(llamacy.ModelFileError, match="it is an adapter"):
        Model(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    ["smollm3", "gpt2", "gptneox", "phi3", "granite", "granite4", "qwen35", "gemma4", "lfm2"],
)
def test_peft_loads_what_we_save_for_it(tmp_path, name):
    model = Model(base := save_random_model(tmp_path / "base", **DECODERS[name]))
    lora = random_lora(model, 2, targets="*")
    lora.save_peft(tmp_path / "lora")
    theirs = peft.PeftModel.from_pretrained(their_model(base), tmp_path / "lora")
    expected = theirs.requires_grad_(False)(as_batch(TOKENS)).logits[0].numpy()
    for ours in (lora, tmp_path / "lora"):
        assert_close(adapted_logits(model, ours), expected, 1e-4)
    assert np.abs(all_logits(model, TOKENS) - expected).max() > 0.02 * np.abs(expected).max()


def test_gguf_under_the_name_of_another_format_is_warned_of(model, tmp_path):
    with pytest.warns(UserWarning, match="save_peft"):
        LoRA.new(model).save(tmp_path / "adapter.safetensors")
