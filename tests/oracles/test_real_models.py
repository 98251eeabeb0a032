"""MiniLM, its reranker, Flan-T5, GPT-2, Pythia and Granite 4.0, with their real weights."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference.checkpoints import as_batch, their_logits, their_model, transformers
from reference.converter import llama_cpp_convert
from support import (
    all_logits,
    assert_close,
    assert_same_bits,
    hub_folder,
    llama_cpp,
    shared,
)

TEXTS = [
    "The cat sat on the mat.",
    "Crème brûlée à São Paulo, İstanbul; ÅNGSTRÖM ﬁ ½",
    "日本語のテキスト 中文文本 한국어 😀",
    "",
    "  spaces\tand\n\nlines  ",
    "A long text about rivers, which goes on and on. " * 70,
]


@pytest.fixture(scope="module")
def sentence_vectors(minilm_folder):
    library = pytest.importorskip("sentence_transformers")
    theirs = library.SentenceTransformer(str(minilm_folder), device="cpu")
    usual = theirs.encode(TEXTS)
    theirs.max_seq_length = 512
    return {256: usual, 512: theirs.encode(TEXTS)}


def test_minilm_from_safetensors(minilm_folder, sentence_vectors):
    model = Model(minilm_folder)
    ours = llamacy.embed(model, TEXTS, truncate=True)
    assert (ours * sentence_vectors[256]).sum(1).min() > 0.99999
    for text, row in zip(TEXTS, ours, strict=True):
        assert_same_bits(llamacy.embed(model, text, truncate=True), row)


def test_minilm_from_llama_cpps_file(minilm_folder, sentence_vectors, tmp_path):
    """That file does not say where sentence-transformers cuts a text, so it is cut at 512."""
    model = Model(llama_cpp_convert(minilm_folder, tmp_path / "theirs.gguf"))
    assert (llamacy.embed(model, TEXTS, truncate=True) * sentence_vectors[512]).sum(
        1
    ).min() > 0.99999


def test_our_minilm_file_runs_in_llama_cpp(minilm_folder, sentence_vectors, tmp_path):
    Model(minilm_folder).save(tmp_path / "ours.gguf")
    done = llama_cpp(
        "llama-embedding",
        "-m",
        tmp_path / "ours.gguf",
        "-p",
        TEXTS[0],
        "--embd-output-format",
        "array",
    )
    assert json.loads(done.stdout)[0] @ sentence_vectors[256][0] > 0.9999


@pytest.mark.parametrize(
    ("name", "content", "outcome"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "cls"),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken"}, "last"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens.*not supported"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "Dense is not"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "query.* is not"),
    ],
)
def test_a_folders_pooling_is_honoured_or_refused(minilm_folder, tmp_path, name, content, outcome):
    folder = shutil.copytree(minilm_folder, tmp_path / "model")
    (folder / name).write_text(json.dumps(content))
    if outcome not in ("cls", "last"):
        with pytest.raises(llamacy.UnsupportedError, match=outcome):
            Model(folder)
        return
    model = Model(folder)
    rows = Context(model).encode(model.tokenizer.encode(TEXTS[0])).embeddings
    assert_same_bits(llamacy.embed(model, TEXTS[0], normalize=False), rows[-(outcome == "last")])


def test_the_reranker():
    folder = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    theirs, tokenizer = (
        their_model(folder, "ForSequenceClassification"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model, documents = Model(folder), [text for text in TEXTS if text]
    for query in ("Where did the cat sit?", "Why rivers? " * 99):
        pairs = tokenizer(
            [query] * len(documents), documents, padding=True, truncation=True, return_tensors="pt"
        )
        ours = llamacy.rerank(model, query, documents, truncate=True)
        np.testing.assert_allclose(ours, theirs(**pairs).logits[:, 0], atol=2e-4)
    with pytest.raises(ValueError, match=r"index 4.*512"):
        llamacy.rerank(model, "Why?", documents)
    with pytest.raises(llamacy.UnsupportedError, match="rerank"):
        llamacy.embed(model, "text")


def test_flan_t5(tmp_path):
    folder = hub_folder("google/flan-t5-small")
    model, theirs = Model(folder), their_model(folder, "ForSeq2SeqLM")
    tokenizer, context = (
        transformers.AutoTokenizer.from_pretrained(folder),
        Context(model, kv_type="f32"),
    )
    for text in [*TEXTS, "a <extra_id_0> b</s> c"]:
        ids = tokenizer.encode(text)
        assert model.tokenizer.encode(text, parse_special=True).tolist() == ids
    assert model.tokenizer.encode("a </s>").tolist().count(1) == 1

    prompts = [
        "Translate to German: The house by the river is wonderful.",
        "Summarize: " + TEXTS[5][:900],
    ]
    for prompt, ours in zip(prompts, llamacy.generate(model, prompts, max_tokens=20), strict=True):
        source = as_batch(tokenizer.encode(prompt))
        reply = theirs.generate(source, max_new_tokens=20, do_sample=False)
        assert ours.tokens.tolist() == [token for token in reply[0, 1:].tolist() if token != 1]
        assert ours.text == tokenizer.decode(reply[0], skip_special_tokens=True)
        expected = theirs(source, decoder_input_ids=reply).logits[0]
        context.encode(source[0])
        assert_close(context.decode(Batch(reply[0], output="all")).logits, expected.numpy(), 1e-4)
        total = expected[:-1].log_softmax(1).gather(1, reply[0, 1:, None]).sum().item()
        assert llamacy.score(context, prompt, [reply[0, 1:].tolist()]) == pytest.approx(
            [total], abs=2e-3
        )

    if importlib.util.find_spec("llguidance"):
        review = "Is this review positive or negative? I loved it."
        held = llamacy.generate(model, review, regex="negative|positive")
        assert (held.text, held.tokens.tolist()) == ("positive", tokenizer.encode("positive")[:-1])
        assert llamacy.generate(model, review, json_schema={"type": "boolean"}).text in (
            "true",
            "false",
        )

    model.save(tmp_path / "ours.gguf")
    done = llama_cpp(
        "llama-completion", "-m", tmp_path / "ours.gguf", "-p", prompts[0], "-n", 20, "--temp", 0
    )
    assert llamacy.generate(model, prompts[0]).text in done.stdout


def test_gpt2():
    folder = hub_folder("openai-community/gpt2")
    model, theirs = Model(folder), their_model(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert model.tokenizer.encode(text).tolist() == tokenizer.encode(text)
    prompt = model.tokenizer.encode("The meaning of life, said the old professor, is")
    whole = theirs.generate(as_batch(prompt), max_new_tokens=24, do_sample=False)
    context = Context(model, n_ctx=2000, kv_type="f32")
    assert (
        llamacy.generate(model, prompt, max_tokens=24).tokens.tolist()
        == whole[0, len(prompt) :].tolist()
    )
    assert_close(
        context.decode(Batch(whole[0], output="all")).logits, theirs(whole).logits[0].numpy(), 1e-4
    )
    with pytest.raises(ValueError, match="only 1024 positions"):
        context.decode(Batch([5], pos=[1024]))
    with pytest.raises(llamacy.ContextFullError, match="1024"):
        llamacy.generate(context, [5] * 1025)


@pytest.fixture(scope="module")
def pythia_folder():
    """Its config.json has the old names of the RoPE settings."""
    return hub_folder("EleutherAI/pythia-70m")


def test_pythias_logits(pythia_folder):
    model = Model(pythia_folder)
    tokens = model.tokenizer.encode(shared("wikitext-2-test-head.txt").read_text()[:3000])[:300]
    expected = their_logits(pythia_folder, tokens)
    assert_close(all_logits(model, tokens, kv_type="f32"), expected, 1e-4)


def test_pythias_tokenizer(pythia_folder):
    """It composes accents, and has added tokens for runs of 2 to 24 spaces."""
    from tokenizers import Tokenizer

    ours = Model(pythia_folder).tokenizer
    theirs = Tokenizer.from_file(str(pythia_folder / "tokenizer.json"))
    code = "def f(x):\n    if x:\n        return x  # 12\n"
    for text in [*TEXTS, code, "cafe\u0301", *(f"a{' ' * n}b" for n in range(52))]:
        assert ours.encode(text).tolist() == theirs.encode(text).ids


def test_pythia_generates_as_transformers_and_llama_cpp_do(pythia_folder, tmp_path):
    model, text = Model(pythia_folder), "def add(a, b):\n    return"
    prompt = model.tokenizer.encode(text)
    ours = llamacy.generate(Context(model, kv_type="f32"), prompt, max_tokens=12)
    whole = their_model(pythia_folder).generate(
        as_batch(prompt), max_new_tokens=12, do_sample=False
    )
    assert ours.tokens.tolist() == whole[0, len(prompt) :].tolist()

    model.save(tmp_path / "ours.gguf")
    done = llama_cpp(
        "llama-completion", "-m", tmp_path / "ours.gguf", "-p", text, "-n", 12, "--temp", 0
    )
    assert text + ours.text in done.stdout


def test_granite_4():
    folder = hub_folder("ibm-granite/granite-4.0-350m")
    model, theirs = Model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert model.tokenizer.encode(text).tolist() == theirs.encode(text)
    messages = [{"role": "user", "content": "Which river runs through Paris?"}]
    tokens = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.encode_chat(messages).tolist() == tokens
    assert_close(all_logits(model, tokens, kv_type="f32"), their_logits(folder, tokens), 1e-4)
    reply = llamacy.chat(model, messages, max_tokens=60)
    assert "Seine" in reply.text
    assert reply.finish_reason != "length"


def test_score(smol_folder):
    model, theirs = Model(smol_folder), their_model(smol_folder)
    prompts, options = (
        ["The capital of France is", "Q: Is ice cold?\nA:"],
        [" Paris", " yes, it is very cold.", " yes, no"],
    )
    ours = llamacy.score(Context(model, kv_type="f32"), prompts, options)
    for prompt, row in zip(map(model.tokenizer.encode, prompts), ours, strict=True):
        for option, total in zip(map(model.tokenizer.encode, options), row, strict=True):
            logprobs = (
                theirs(as_batch([*prompt, *option])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
            )
            assert total == pytest.approx(
                logprobs.gather(1, as_batch(option).T).sum().item(), abs=2e-4
            )
