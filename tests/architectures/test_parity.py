"""Every architecture against transformers, on small random models with awkward sizes."""

import io
import json
import re
import shutil

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference.checkpoints import as_batch, save_random_model, their_logits, their_model, torch
from reference.decoders import DECODERS, USUAL
from reference.encoders import ENCODER_SIZES, ENCODERS, T5, T5S
from support import (
    ISAS,
    all_logits,
    assert_close,
    assert_same_bits,
    llama_cpp,
    llama_cpp_convert,
    shared,
    some_tokens,
)

TOKENS = some_tokens(300, 211)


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


def assert_encodes_as_there(model, folder):
    tokens, types = (
        TOKENS[TOKENS != 1],
        (np.arange((TOKENS != 1).sum()) > 90) * int("roberta" not in folder.name),
    )
    expected = their_model(folder, "")(as_batch(tokens), token_type_ids=as_batch(types))
    ours = Context(model, n_ubatch=16).encode(Batch(tokens, token_types=types, output="all"))
    assert_close(ours.embeddings, expected.last_hidden_state[0].numpy(), 1e-4)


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


def assert_t5_as_there(model, folder):
    source, reply = TOKENS[:170], TOKENS[140:]
    expected = their_model(folder, "ForSeq2SeqLM")(
        as_batch(source), decoder_input_ids=as_batch(reply)
    )
    context = Context(model, kv_type="f32")
    assert_close(
        context.encode(source).embeddings, expected.encoder_last_hidden_state[0].numpy(), 1e-4
    )
    assert_close(
        context.decode(Batch(reply, output="all")).logits, expected.logits[0].numpy(), 1e-4
    )


@pytest.mark.parametrize("name", T5S)
def test_t5(tmp_path, name):
    assert_t5_as_there(Model(save_random_model(tmp_path, **T5S[name])), tmp_path)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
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


# ---- llama.cpp's files, and ours in llama.cpp ----


def add_byte_level_tokenizer(folder, source):
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)


def add_sentencepiece(folder, model_type):
    sentencepiece = pytest.importorskip("sentencepiece")
    lines = shared("wikitext-2-test-head.txt").read_text().split("\n")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines[:60]),
        model_writer=model,
        vocab_size=209,
        model_type=model_type,
        minloglevel=2,
    )
    for name in ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"):
        (folder / name).write_bytes(model.getvalue())


def add_gemma_4_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, normalizers

    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁abcdefghijklmnopqrstuvwxyz0123456789.", "th", "the"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [("t", "h"), ("th", "e")]
    theirs = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    theirs.normalizer = normalizers.Replace(" ", "▁")
    theirs.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    theirs.add_special_tokens(tokens[:4])
    theirs.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def with_vocabulary(name, size):
    sizes = dict.fromkeys(
        USUAL[name].keys() & {"vocab_size_per_layer_input"} | {"vocab_size"}, size
    )
    return USUAL[name] | sizes


@pytest.mark.parametrize("name", USUAL)
def test_decoders_from_llama_cpps_converter(tmp_path, name, smol_folder):
    if name in ("mixtral", "qwen2", "gemma2", "gemma3", "phi3"):
        add_sentencepiece(save_random_model(tmp_path, **USUAL[name]), "bpe")
    elif name.startswith("gemma4"):
        add_gemma_4_tokenizer(save_random_model(tmp_path, **with_vocabulary(name, 300)))
    else:
        add_byte_level_tokenizer(
            save_random_model(tmp_path, **USUAL[name], vocab_size=49152), smol_folder
        )
    expected = their_logits(tmp_path, TOKENS)
    if name == "gptneox":
        # The converter needs `rotary_pct`, which transformers 5 drops from a model that it knows.
        config = json.loads((tmp_path / "config.json").read_text())
        config |= {"rotary_pct": 0.5, "model_type": "unknown"}
        (tmp_path / "config.json").write_text(json.dumps(config))
    model = Model(llama_cpp_convert(tmp_path, tmp_path / "theirs.gguf"))
    assert_close(all_logits(model, TOKENS, kv_type="f32"), expected, 1e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_from_llama_cpps_converter(tmp_path, name, minilm_folder):
    options, folder = ENCODERS[name] | ENCODER_SIZES, tmp_path / name
    if name == "xlm-roberta":
        add_sentencepiece(save_random_model(folder, kind="", **options), "unigram")
    else:
        add_byte_level_tokenizer(
            save_random_model(folder, kind="", **options, vocab_size=30522), minilm_folder
        )
    published = {
        **dict.fromkeys(
            ("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm"), False
        ),
        "n_positions": 8192,
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | (published if name == "nomic-bert" else {}))
    )
    assert_encodes_as_there(Model(llama_cpp_convert(folder, tmp_path / "theirs.gguf")), folder)


def test_t5_from_llama_cpps_converter(tmp_path):
    add_sentencepiece(
        save_random_model(tmp_path, **T5 | {"num_decoder_layers": 2}, n_positions=512), "unigram"
    )
    assert_t5_as_there(Model(llama_cpp_convert(tmp_path, tmp_path / "theirs.gguf")), tmp_path)


@pytest.mark.parametrize("name", USUAL)
def test_our_files_run_in_llama_cpp(tmp_path, name, smol_folder):
    """The text stays within Phi-3's sliding window, because llama.cpp ignores that."""
    text = tmp_path / "text"
    text.write_text(shared("wikitext-2-test-head.txt").read_text()[:700].rstrip())
    sizes = with_vocabulary(name, 49152) | {
        "max_position_embeddings": 4096 if name == "phi3" else 512
    }
    add_byte_level_tokenizer(save_random_model(tmp_path, **sizes), smol_folder)
    model = Model(tmp_path)
    model.save(tmp_path / "ours.gguf")
    flags = ("-c", 64, "-b", 64, "--chunks", 1, "-fa", "off", "--no-warmup")
    done = llama_cpp("llama-perplexity", "-m", tmp_path / "ours.gguf", "-f", text, *flags)
    theirs = float(re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1])
    ours = llamacy.perplexity(model, model.tokenizer.encode(text.read_text())[:64], n_ctx=64)
    assert ours.value == pytest.approx(theirs, rel=3e-3)
