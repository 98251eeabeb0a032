"""Encoders, their heads, scores and activations, against transformers and sentence-transformers."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference.checkpoints import as_batch, save_random_model, their_model, torch, transformers
from reference.decoders import DECODERS
from reference.encoders import ENCODER_SIZES, HEADED
from support import SMOL, assert_close, assert_same_bits, hub_folder, some_tokens

torch.set_num_threads(1)
TOKENS = 3 + some_tokens(150, 208)
TEXTS = [
    "The naïve café owner's résumé impressed  Zoë, who lives in Berlin.",
    " 東京は日本の首都です。 Ünïcödé ﬁ e\u0301 👩‍👩‍👧 🎉 ok\n\n\tEnd  ",
    "I did not like it at all.",
]


def near(actual, expected, most=1e-3):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=0, atol=most)


def assert_same_alone_and_together(task, model, inputs, array_of=np.asarray):
    for together, each in zip(task(model, inputs), inputs, strict=True):
        assert_same_bits(array_of(together), array_of(task(model, each)))


# ---- Random weights ----


@pytest.mark.parametrize("name", [*HEADED, "qwen3", "gpt2", "gemma3", "qwen35"])
def test_classifiers_of_texts_and_of_tokens(tmp_path, name):
    options = ENCODER_SIZES | HEADED[name] if name in HEADED else DECODERS[name]
    inputs = [TOKENS, TOKENS[:7], np.append(TOKENS[:40], [1] * (name not in HEADED)).astype("i4")]
    labels = {"id2label": {0: "a", 1: "b", 2: "c"}}
    kind = "ForSequenceClassification"
    folder = save_random_model(tmp_path / "texts", kind=kind, **options, **labels)
    model, theirs = Model(folder), their_model(folder, kind)
    assert model.labels == ("a", "b", "c")
    expected = torch.cat([theirs(as_batch(ids)).logits for ids in inputs])
    assert_close(llamacy.classify(model, inputs, raw=True), expected.numpy(), 1e-4)
    near(llamacy.classify(model, inputs), expected.softmax(-1), 1e-4)
    assert_same_alone_and_together(llamacy.classify, model, inputs)
    with pytest.raises(llamacy.UnsupportedError, match=r"for classify\(\)"):
        llamacy.classify_tokens(model, TOKENS)
    if name in ("gemma3", "qwen35"):
        return  # transformers has no classifier of their tokens.

    kind = "ForTokenClassification"
    folder = save_random_model(tmp_path / "tokens", kind=kind, **options, **labels)
    model, expected = Model(folder), their_model(folder, kind)(as_batch(TOKENS)).logits[0]
    near(llamacy.classify_tokens(model, TOKENS).probabilities, expected.softmax(-1), 1e-4)
    assert_same_alone_and_together(
        llamacy.classify_tokens, model, inputs, lambda r: r.probabilities
    )
    with pytest.raises(llamacy.UnsupportedError, match="for classify_tokens"):
        llamacy.classify(model, TOKENS)


@pytest.mark.parametrize(
    ("problem", "n_labels", "function"),
    [
        (None, 1, torch.sigmoid),
        ("multi_label_classification", 3, torch.sigmoid),
        ("regression", 1, lambda x: x),
    ],
)
def test_a_classifiers_problem_type(tmp_path, problem, n_labels, function):
    kind = "ForSequenceClassification"
    folder = save_random_model(tmp_path, kind=kind, num_labels=n_labels, problem_type=problem)
    expected = function(their_model(folder, kind)(as_batch(TOKENS)).logits[0])
    near(llamacy.classify(Model(folder), TOKENS), expected, 1e-4)


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma2", "gemma4", "gpt-oss", "qwen35", "mistral window", "gpt2", "phi3"]
)
def test_patterns_and_token_scores_of_decoders(tmp_path, name):
    folder = save_random_model(tmp_path, **DECODERS[name])
    model, theirs = Model(folder), their_model(folder)(as_batch(TOKENS), output_attentions=True)
    ours = llamacy.capture(model, TOKENS, "*.pattern")
    expected = [each[0].transpose(0, 1) for each in theirs.attentions if each is not None]
    for pattern, own in zip(ours.values(), expected, strict=True):
        near(pattern, own, 1e-4)
    # A context gives the same from its cache, in any pieces.
    context = Context(model, kv_type="f32", n_ubatch=16, swa_full=False)
    context.decode(TOKENS[:100])
    for key, pattern in context.decode(TOKENS[100:], capture="*.pattern").activations.items():
        assert_same_bits(pattern, ours[key][100:])

    scores, logprobs = llamacy.token_logprobs(model, TOKENS), theirs.logits[0, :-1].log_softmax(-1)
    near(scores.logprobs[1:], logprobs[range(149), TOKENS[1:].tolist()])
    near(scores.entropy[1:], -(logprobs.exp() * logprobs).sum(-1))
    assert np.isnan([scores.logprobs[0], scores.entropy[0]]).all()


@pytest.mark.parametrize("name", HEADED)
def test_patterns_of_encoders(tmp_path, name):
    folder = save_random_model(tmp_path, kind="", **ENCODER_SIZES | HEADED[name])
    theirs = their_model(folder, "")(as_batch(TOKENS), output_attentions=True)
    ours = llamacy.capture(Model(folder), TOKENS, ["*.pattern", "final_norm"])
    assert_close(ours.pop("final_norm"), theirs.last_hidden_state[0].numpy(), 1e-4)
    for pattern, own in zip(ours.values(), theirs.attentions, strict=True):
        near(pattern, own[0].transpose(0, 1), 1e-4)


@pytest.mark.parametrize("name", ["qwen3", "qwen35", "phi3", "gemma3"])
def test_heads_and_neurons_are_the_inputs_of_the_last_matrices(tmp_path, name):
    folder = save_random_model(tmp_path, **DECODERS[name])
    model, theirs, seen = Model(folder), their_model(folder), {}
    index = max(i for i, each in enumerate(theirs.model.layers) if hasattr(each, "self_attn"))
    layer, names = (
        theirs.model.layers[index],
        [f"layer.{index}.attn.heads", f"layer.{index}.ffn.hidden"],
    )

    def halve_some(module, inputs):
        seen[module] = inputs[0][0].clone()
        inputs[0][..., :10] *= 0.5

    modules = layer.self_attn.o_proj, layer.mlp.down_proj
    for module in modules:
        module.register_forward_pre_hook(halve_some)
    expected = theirs(as_batch(TOKENS)).logits[0].numpy()

    given = []

    def patch(rows):
        given.append(rows.reshape(len(rows), -1).copy())
        rows.reshape(len(rows), -1)[:, :10] *= 0.5
        return rows

    context = Context(model, kv_type="f32", n_ubatch=16)
    output = context.decode(Batch(TOKENS, output="all"), patch=dict.fromkeys(names, patch))
    assert_close(output.logits, expected, 1e-4)
    for rows, module in zip(given, modules, strict=True):
        assert_close(rows, seen[module].numpy(), 1e-4)


def test_a_stride_is_transformers_sliding_window(tmp_path):
    folder = save_random_model(tmp_path, **DECODERS["qwen3"])
    theirs, expected = their_model(folder), np.full(150, np.nan)
    for start in reversed(range(0, 150 - 64 + 25, 25)):
        window = TOKENS[start : start + 64]
        logprobs = theirs(as_batch(window)).logits[0, :-1].log_softmax(-1)
        expected[start + 1 : start + len(window)] = logprobs[range(len(window) - 1), window[1:]]
    context = Context(Model(folder), n_ctx=64)
    near(llamacy.token_logprobs(context, TOKENS, stride=25).logprobs, expected)
    with pytest.raises(llamacy.ContextFullError, match="a stride would"):
        llamacy.token_logprobs(context, TOKENS)


# ---- Sentence-transformers' folders of the models that are out of reach ----


def with_smol_tokenizer(folder, adds_end=False, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL))
    if adds_end:
        from tokenizers.processors import TemplateProcessing

        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
        )
    tokenizer.chat_template = options.pop("template", None)
    tokenizer.save_pretrained(folder)
    return save_random_model(folder, vocab_size=len(tokenizer), **options)


@pytest.mark.parametrize("name", ["EmbeddingGemma", "Qwen3"])
def test_the_embedders_that_are_made_of_decoders(tmp_path, name):
    library = pytest.importorskip("sentence_transformers")
    parts = library.sentence_transformer.modules
    if name == "Qwen3":
        options, rest = DECODERS["qwen3"], [parts.Pooling(72, "lasttoken")]
    else:
        options = DECODERS["gemma3"] | {"use_bidirectional_attention": True, "sliding_window": 12}
        linear = {"bias": False, "activation_function": torch.nn.Identity()}
        rest = [parts.Pooling(72), parts.Dense(72, 96, **linear), parts.Dense(96, 40, **linear)]
    folder = with_smol_tokenizer(tmp_path / "base", adds_end=True, kind="", **options)
    modules = [parts.Transformer(str(folder)), *rest, parts.Normalize()]
    library.SentenceTransformer(modules=modules, prompts={"query": "Find: "}).save(
        str(tmp_path / "st")
    )
    expected = library.SentenceTransformer(str(tmp_path / "st")).encode(TEXTS, prompt_name="query")
    model = Model(tmp_path / "st")
    assert ((llamacy.embed(model, TEXTS, prompt_name="query") * expected).sum(1) > 0.99999).all()
    assert_same_alone_and_together(llamacy.embed, model, TEXTS)


RERANKING = (
    "<|im_start|>system\nJudge.<|im_end|>\n{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n"
    "{% endfor %}<|im_start|>assistant\n"
)


def test_a_reranker_that_answers_yes_or_no(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    folder = with_smol_tokenizer(tmp_path / "base", template=RERANKING, **DECODERS["qwen3"])
    options = {"prompts": {"query": "Find it."}, "default_prompt_name": "query"}
    library.CrossEncoder(str(folder), **options).save(str(tmp_path / "st"))
    theirs, model = library.CrossEncoder(str(tmp_path / "st")), Model(tmp_path / "st")
    pairs, raw = [("Who?", text) for text in TEXTS], torch.nn.Identity()
    near(llamacy.rerank(model, "Who?", TEXTS), theirs.predict(pairs, activation_fn=raw))
    expected = theirs.predict(pairs, prompt="Other.", activation_fn=raw)
    near(llamacy.rerank(model, "Who?", TEXTS, prompt="Other."), expected)
    # Truncation cuts the document, and keeps the end of the template.
    context, long = Context(model, n_ctx=60), "word " * 200
    kept = max(
        n
        for n in range(60)
        if len(
            theirs.preprocess([("Who?", long[: 5 * n].strip())], prompt="Find it.")["input_ids"][0]
        )
        <= 60
    )
    near(
        llamacy.rerank(context, "Who?", long, truncate=True),
        llamacy.rerank(model, "Who?", long[: 5 * kept].strip()),
    )


# ---- Published weights ----


def published(name, kind):
    folder = hub_folder(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return Model(folder), their_model(folder, kind), tokenizer


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
        pytest.param("google-bert/bert-base-cased", marks=pytest.mark.slow),
    ],
)
def test_published_masked_models(name):
    model, theirs, tokenizer = published(name, "ForMaskedLM")
    mask = tokenizer.mask_token
    texts = [f"Paris is the {mask} of {mask}.", f"{TEXTS[1]} {mask} {TEXTS[0] * 9}"]
    for text, ours in zip(texts, llamacy.fill_mask(model, texts, top=3), strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        expected = theirs(ids).logits[ids == tokenizer.mask_token_id].log_softmax(-1).topk(3)
        assert ours.top_tokens.tolist() == expected.indices.tolist()
        near(ours.top_logprobs, expected.values)
    assert_same_alone_and_together(llamacy.fill_mask, model, texts, lambda r: r.top_logprobs)

    ours, ids = llamacy.token_logprobs(model, TEXTS[2]), torch.tensor(tokenizer(TEXTS[2]).input_ids)
    inner = range(1, len(ids) - 1)
    copies = ids.repeat(len(inner), 1)
    copies[range(len(inner)), inner] = tokenizer.mask_token_id
    logprobs = theirs(copies).logits[range(len(inner)), inner].double().log_softmax(-1)
    near(ours.logprobs[1:-1], logprobs[range(len(inner)), ids[1:-1]])
    near(ours.entropy[1:-1], -(logprobs.exp() * logprobs).sum(-1))
    assert np.isnan(ours.logprobs[[0, -1]]).all()


def test_a_published_sentiment_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, theirs, tokenizer = published(name, "ForSequenceClassification")
    assert model.labels == ("NEGATIVE", "POSITIVE")
    for given, batch in ((TEXTS, [TEXTS]), ([TEXTS[1:]], [TEXTS[1:2], TEXTS[2:]])):
        logits = theirs(**tokenizer(*batch, padding=True, return_tensors="pt")).logits
        near(llamacy.classify(model, given, raw=True), logits)
        near(llamacy.classify(model, given), logits.softmax(-1), 1e-5)


def test_a_published_tagger():
    model, theirs, tokenizer = published("dslim/bert-base-NER", "ForTokenClassification")
    for text, ours in zip(TEXTS, llamacy.classify_tokens(model, TEXTS), strict=True):
        near(ours.probabilities, theirs(as_batch(tokenizer(text).input_ids)).logits[0].softmax(-1))
    ours = llamacy.classify_tokens(model, TEXTS[0])
    places = [model.labels[best].endswith("LOC") for best in ours.probabilities.argmax(1)]
    assert [TEXTS[0][start:end] for start, end in ours.offsets[places]] == ["Berlin"]


def test_published_mpnet():
    library = pytest.importorskip("sentence_transformers")
    folder = hub_folder("sentence-transformers/all-mpnet-base-v2")
    model, texts = Model(folder), [*TEXTS, TEXTS[0] * 12]
    expected = library.SentenceTransformer(str(folder)).encode(texts)
    assert ((llamacy.embed(model, texts) * expected).sum(1) > 0.99999).all()
    assert_same_alone_and_together(llamacy.embed, model, TEXTS)


def test_a_published_decoders_scores_and_choices():
    model, theirs, tokenizer = published(SMOL, "ForCausalLM")
    for text, ours in zip(TEXTS, llamacy.token_logprobs(model, TEXTS), strict=True):
        ids = tokenizer(text).input_ids
        logprobs = theirs(as_batch(ids)).logits[0, :-1].double().log_softmax(-1)
        near(ours.logprobs[1:], logprobs[range(len(ids) - 1), ids[1:]])
        near(ours.entropy[1:], -(logprobs.exp() * logprobs).sum(-1))
        assert [word.text for word in ours.words()] == text.split()
    assert_same_alone_and_together(llamacy.token_logprobs, model, TEXTS, lambda r: r.logprobs)

    chat = [{"role": "user", "content": "Is ice cold?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    choices = [tokenizer(word).input_ids[0] for word in ("Yes", "No")]
    expected = theirs(as_batch(prompt)).logits[0, -1, choices].softmax(-1)
    near(llamacy.choose(Context(model, kv_type="f32"), chat, ["Yes", "No"]), expected, 1e-4)
