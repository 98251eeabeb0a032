"""Every architecture against transformers, on small random models with awkward sizes."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model
from llamacy.tensor import GGUFFile

from reference.checkpoints import (
    SIZES,
    as_batch,
    change_config,
    save_random_model,
    their_logits,
    their_model,
    torch,
)
from reference.comparisons import TOKENS, assert_encodes_as_there, assert_t5_as_there
from reference.decoders import DECODERS, USUAL
from reference.encoders import ENCODER_SIZES, ENCODERS, T5, T5S
from support import (
    ISAS,
    all_logits,
    assert_close,
    assert_same_bits,
)


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(tmp_path, name, monkeypatch):
    model = Model(save_random_model(tmp_path, **DECODERS[name]))
    logits = all_logits(model, TOKENS, kv_type="f32")
    assert_close(logits, their_logits(tmp_path, TOKENS), 1e-4)

    context = Context(model, kv_type="f32", n_threads=3)
    output = context.decode(TOKENS[:290], capture=f"layer.{model.n_layer - 1}.out")
    assert_same_bits(model.unembed(*output.activations.values()), logits[:290])
    for at in range(290, 294):
        assert_same_bits(context.decode(TOKENS[at : at + 1]).logits[0], logits[at])
    n_fused = len(context.graph.ops)
    monkeypatch.setenv("LLAMACY_FUSION", "0")
    assert len(context.graph.ops) > n_fused
    for isa in ISAS[:-1]:
        monkeypatch.setenv("LLAMACY_ISA", isa)
        assert_same_bits(
            all_logits(Model(tmp_path), TOKENS[:80], kv_type="f32", n_ubatch=7), logits[:80]
        )


@pytest.mark.parametrize("name", ["gemma3", "smollm3", "phi3"])
def test_each_layers_keys_shift_by_its_own_rope(tmp_path, name):
    model = Model(save_random_model(tmp_path, **USUAL[name]))
    moved, fresh = Context(model, kv_type="f32"), Context(model, kv_type="f32")
    moved.decode(TOKENS[:40])
    moved.memory.shift(0, 0, None, 100)
    fresh.decode(Batch(TOKENS[:40], pos=np.arange(100, 140)))
    assert_close(moved.decode([5]).logits, fresh.decode([5]).logits, 1e-4)


def test_a_decoders_layers_as_an_embedding_model(tmp_path):
    """The model has no head, attends both ways, and ends each text with a token other than EOS."""
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

    save_random_model(tmp_path, "qwen2", kind="", is_causal=False)
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / "config.json").write_text('{"pooling_mode": "lasttoken"}')
    (tmp_path / "modules.json").write_text('[{"type": "models.Pooling", "path": "pool"}]')
    theirs = Tokenizer(models.BPE({"a": 0, "y": 1, "<eos>": 2}, []))
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    theirs.add_tokens(
        [AddedToken("<last>", special=True), "</s>", AddedToken("<b>", lstrip=True, rstrip=True)]
    )
    theirs.post_processor = processors.TemplateProcessing(
        "$A <last>", special_tokens=[("<last>", 3)]
    )
    theirs.save(str(tmp_path / "tokenizer.json"))

    model, text = Model(tmp_path), "ay</s>y \n<b> a"
    ids = theirs.encode(text).ids
    assert model.tokenizer.encode(text).tolist() == ids
    assert model.tokenizer.eos_ids == {2, 3}
    expected = their_model(tmp_path, "")(as_batch(ids)).last_hidden_state[0, -1].numpy()
    assert_close(llamacy.embed(model, text, normalize=False), expected, 1e-4)
    with pytest.raises(llamacy.UnsupportedError, match="no logits"):
        llamacy.generate(model, text)


def test_long_rope(tmp_path):
    save_random_model(tmp_path, **USUAL["phi3"] | {"original_max_position_embeddings": 128})
    short, long = Model(tmp_path), Model(tmp_path, long_rope=True)
    assert_close(all_logits(long, TOKENS, kv_type="f32"), their_logits(tmp_path, TOKENS), 1e-4)
    assert_close(
        all_logits(short, TOKENS[:128], kv_type="f32"), their_logits(tmp_path, TOKENS[:128]), 1e-4
    )
    assert short.fingerprint != long.fingerprint
    with pytest.raises(ValueError, match="only 128 positions"):
        all_logits(short, TOKENS)
    with pytest.raises(llamacy.ContextFullError, match="long_rope=True"):
        llamacy.score(short, TOKENS, [[5]])


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "granite", "gpt2"])
def test_given_embeddings_are_scaled_as_there(tmp_path, name):
    save_random_model(tmp_path, **USUAL[name])
    rows = torch.randn(1, 9, 72)
    ours = Context(Model(tmp_path), kv_type="f32").decode(Batch(embeddings=rows[0], output="all"))
    assert_close(ours.logits, their_model(tmp_path)(inputs_embeds=rows).logits[0].numpy(), 1e-4)


def test_the_text_part_of_a_gemma_3_with_vision(tmp_path):
    text = {k: v for k, v in USUAL["gemma3"].items() if k != "final_logit_softcapping"}
    text |= {"vocab_size": 211, "hidden_size": 72, "intermediate_size": 100, "head_dim": 20}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    save_random_model(tmp_path, "gemma3", text_config=text, vision_config=vision)
    assert_close(
        all_logits(Model(tmp_path), TOKENS, kv_type="f32"), their_logits(tmp_path, TOKENS), 1e-4
    )


@pytest.mark.parametrize("quantize", ["q8_0", "q4_k_m"])
def test_quantised_experts_follow_their_own_weights(tmp_path, quantize):
    sizes = {
        "hidden_size": 256,
        "moe_intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_experts_per_tok": 7,
    }
    model = Model(save_random_model(tmp_path, **USUAL["qwen3moe"] | sizes), quantize=quantize)
    model.save(tmp_path / "saved.gguf")
    logits = all_logits(model, TOKENS)
    assert_same_bits(all_logits(model, TOKENS, n_ubatch=5, n_threads=3), logits)
    exact = all_logits(Model(tmp_path / "saved.gguf", quantize="f32"), TOKENS)
    assert 0 < np.linalg.norm(logits - exact) < 0.04 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(tmp_path, name):
    folder = save_random_model(tmp_path / name, kind="", **ENCODERS[name], **ENCODER_SIZES)
    assert_encodes_as_there(Model(folder), folder)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_classifiers(tmp_path, name):
    kind, tokens = "ForSequenceClassification", TOKENS[TOKENS != 1][:50]
    save_random_model(tmp_path, kind=kind, num_labels=3, **ENCODERS[name], **ENCODER_SIZES)
    expected = their_model(tmp_path, kind)(as_batch(tokens)).logits[0].numpy()
    assert_close(Context(Model(tmp_path)).encode(tokens).pooled[0], expected, 1e-4)


@pytest.mark.parametrize("name", T5S)
def test_t5(tmp_path, name):
    assert_t5_as_there(Model(save_random_model(tmp_path, **T5S[name])), tmp_path)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ({"model_type": "bert", "kind": "", "hidden_act": "relu"}, "hidden_act"),
        (
            {"model_type": "bert", "kind": "", "position_embedding_type": "relative_key"},
            "relative_key",
        ),
        (T5 | {"feed_forward_proj": "gated-silu"}, "gated-silu"),
    ],
)
def test_a_setting_that_we_do_not_apply_is_refused(tmp_path, options, setting):
    with pytest.raises(llamacy.UnsupportedError, match=setting):
        Model(save_random_model(tmp_path, **options))


@pytest.mark.parametrize(
    ("name", "model_type", "vision"),
    [
        ("qwen35", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 72}),
        ("gemma4", "gemma4", {"num_hidden_layers": 1, "position_embedding_size": 8}),
        ("mistral3", "mistral3", {"num_hidden_layers": 1, "num_attention_heads": 2}),
    ],
)
def test_the_text_part_of_a_multimodal_model(tmp_path, name, model_type, vision):
    options = {"text_config": SIZES | USUAL[name], **dict.fromkeys(SIZES, ...)}
    options["vision_config"] = vision | {"hidden_size": 16, "intermediate_size": 16}
    kind = "ForImageTextToText"
    save_random_model(tmp_path, model_type, kind=kind, **options)
    expected = their_model(tmp_path, kind)(as_batch(TOKENS)).logits[0].numpy()
    assert_close(all_logits(Model(tmp_path), TOKENS, kv_type="f32"), expected, 1e-4)


def test_gpt_oss_as_it_is_published_keeps_its_mxfp4(tmp_path):
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 96, "intermediate_size": 64}
    theirs = their_model(save_random_model(tmp_path, **USUAL["gpt-oss"] | sizes))
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        n_experts, n_inputs, n_outputs = tensors.pop(name).shape
        shape = (n_experts, n_outputs, n_inputs // 32)
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
        theirs.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})

    expected = theirs(as_batch(TOKENS)).logits[0].numpy()
    exact = all_logits(Model(tmp_path, quantize="f32"), TOKENS, kv_type="f32")
    assert_close(exact, expected, 1e-4)
    model = Model(tmp_path)
    model.save(tmp_path / "saved.gguf")
    with GGUFFile(tmp_path / "saved.gguf") as file:
        assert file.read("blk.1.ffn_up_exps.weight").type == "mxfp4"
    errors = np.linalg.norm(all_logits(model, TOKENS) - exact, axis=1)
    assert 0 < np.median(errors / np.linalg.norm(exact, axis=1)) < 0.02


def test_gemma_4_runs_its_sharing_layers_only_for_rows_with_an_output(tmp_path):
    model = Model(save_random_model(tmp_path, **USUAL["gemma4"]))
    context = Context(model)
    assert_same_bits(context.decode(TOKENS).logits[0], all_logits(model, TOKENS)[-1])
    attentions = [line for line in str(context.graph).splitlines() if "attention" in line]
    assert ["f32[wanted" in line for line in attentions] == [False] * 4 + [True] * 2
