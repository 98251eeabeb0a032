"""Every architecture from llama.cpp's converter, and our files in llama.cpp."""

import io
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import llamacy
from llamacy import Model

from reference.checkpoints import (
    as_batch,
    change_config,
    save_random_model,
    their_logits,
    their_model,
)
from reference.comparisons import TOKENS, assert_encodes_as_there, assert_t5_as_there
from reference.converter import llama_cpp_convert
from reference.decoders import USUAL
from reference.encoders import ENCODER_SIZES, ENCODERS, HEADED, T5
from support import (
    all_logits,
    assert_close,
    assert_same_bits,
    llama_cpp,
    shared,
)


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


def add_mtp_block(folder):
    """transformers has no module for multi-token prediction, so it saves none."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".layers.3." in name]:
        tensors["mtp.layers.0." + name.partition(".layers.3.")[2]] = tensors[name] / 2
    random = np.random.RandomState(0)
    tensors["mtp.fc.weight"] = random.randn(72, 144).astype("f4")
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = random.randn(72).astype("f4")
    save_file(tensors, folder / "model.safetensors")


def write_as_published(folder, name):
    """The converter needs what published models have and transformers 5 does not save.

    A `model_type` that transformers does not know keeps it from rewriting the config on the way.
    """
    if name == "gptneox":
        change_config(folder, rotary_pct=0.5, model_type="unknown")
    elif USUAL[name]["model_type"] == "granitemoehybrid":
        change_config(folder, layer_types=USUAL[name]["layer_types"], model_type="unknown")
    elif name == "nemotron_h":
        absent = [
            "num_experts_per_tok",
            "n_routed_experts",
            "n_group",
            "topk_group",
            "layers_block_type",
        ]
        change_config(folder, **dict.fromkeys(absent, ...), model_type="unknown")
        change_config(folder, hybrid_override_pattern="M-*M-", num_hidden_layers=5)
    elif name.startswith("qwen35"):
        add_mtp_block(folder)
        change_config(folder, mtp_num_hidden_layers=1, model_type="unknown")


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
    write_as_published(tmp_path, name)
    model = Model(llama_cpp_convert(tmp_path, tmp_path / "theirs.gguf"))
    assert_close(all_logits(model, TOKENS, kv_type="f32"), expected, 1e-4)
    if name.startswith("qwen35"):
        change_config(tmp_path, model_type=USUAL[name]["model_type"])
        ours = Model(tmp_path)
        for part in ("nextn.eh_proj", "nextn.enorm", "nextn.shared_head_norm", "attn_q"):
            assert_same_bits(*(each.tensor(f"blk.5.{part}.weight") for each in (ours, model)))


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
    change_config(folder, **(published if name == "nomic-bert" else {}))
    assert_encodes_as_there(Model(llama_cpp_convert(folder, tmp_path / "theirs.gguf")), folder)


@pytest.mark.parametrize("name", ["distilbert", "modernbert", "gemma-embedding"])
def test_encoders_with_no_token_types_from_llama_cpps_converter(tmp_path, name, minilm_folder):
    if name == "gemma-embedding":
        options = USUAL["gemma3"] | {"use_bidirectional_attention": True}
        add_sentencepiece(save_random_model(tmp_path, kind="", **options), "bpe")
    else:
        options = HEADED[name] | ENCODER_SIZES | {"vocab_size": 30522}
        add_byte_level_tokenizer(save_random_model(tmp_path, kind="", **options), minilm_folder)
    expected = their_model(tmp_path, "")(as_batch(TOKENS)).last_hidden_state[0].numpy()
    if name == "modernbert":  # The converter needs this, which published models have.
        change_config(tmp_path, layer_norm_eps=1e-5)
    context = llamacy.Context(Model(llama_cpp_convert(tmp_path, tmp_path / "theirs.gguf")))
    assert_close(context.encode(llamacy.Batch(TOKENS, output="all")).embeddings, expected, 1e-4)


def test_t5_from_llama_cpps_converter(tmp_path):
    add_sentencepiece(
        save_random_model(tmp_path, **T5 | {"num_decoder_layers": 2}, n_positions=512), "unigram"
    )
    assert_t5_as_there(Model(llama_cpp_convert(tmp_path, tmp_path / "theirs.gguf")), tmp_path)


def perplexities(folder, model):
    """Returns ours and llama.cpp's, within Phi-3's sliding window, which llama.cpp ignores."""
    text, path = folder / "text", folder / "ours.gguf"
    text.write_text(shared("wikitext-2-test-head.txt").read_text()[:700].rstrip())
    model.save(path)
    flags = ("-c", 64, "-b", 64, "--chunks", 1, "-fa", "off", "--no-warmup")
    done = llama_cpp("llama-perplexity", "-m", path, "-f", text, *flags)
    ours = llamacy.perplexity(model, model.tokenizer.encode(text.read_text())[:64], n_ctx=64)
    return ours.value, float(re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1])


# The llama.cpp of CI is older than LFM3. Give `-m slow` to try that with a later one.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "lfm3")) for name in USUAL]
)
def test_our_files_run_in_llama_cpp(tmp_path, name, smol_folder):
    sizes = with_vocabulary(name, 49152)
    sizes["max_position_embeddings"] = 4096 if name == "phi3" else 512
    if name == "gpt-oss":  # The llama.cpp of CI always rounds YaRN's range of dimensions.
        sizes["rope_parameters"] = sizes["rope_parameters"] | {"truncate": True}
    add_byte_level_tokenizer(save_random_model(tmp_path, **sizes), smol_folder)
    ours, theirs = perplexities(tmp_path, Model(tmp_path))
    assert ours == pytest.approx(theirs, rel=3e-3)


@pytest.mark.parametrize(
    "name", ["qwen35", "gemma4", "gpt-oss", "lfm2", "granitehybrid", "nemotron_h"]
)
def test_our_quantised_files_run_in_llama_cpp(tmp_path, name, smol_folder):
    """Each program rounds the activations in its own way, so the two agree less closely."""
    sizes = with_vocabulary(name, 49152) | {"hidden_size": 96, "intermediate_size": 256}
    add_byte_level_tokenizer(save_random_model(tmp_path, **sizes), smol_folder)
    ours, theirs = perplexities(tmp_path, Model(tmp_path, quantize="q4_k_m"))
    assert ours == pytest.approx(theirs, rel=0.03)
