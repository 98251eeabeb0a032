"""Against transformers in float32. Needs the `oracle` extra."""

import json
from pathlib import Path

import numpy as np
import pytest

import llamacy
from llamacy import Model, Tokenizer

from reference.checkpoints import save_random_model, their_logits
from support import all_logits, assert_close, shared, some_tokens

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXTS = [
    "",
    " ",
    "   \n\t ",
    "nul\0inside",
    "Crème brûlée à São Paulo, İstanbul",
    "日本語 한국어 😀👩‍👩‍👧 ½ ٣",
    " leading and trailing  ",
    "don't STOP 12345.678\r\n",
    "-" * 200 + "\n" + " " * 100 + "x",
]
CHATS = [
    [{"role": "user", "content": "What is 2 < 3?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " é 😀\n"},
        {"role": "assistant", "content": "\nYes."},
        {"role": "user", "content": ""},
    ],
]


def test_smollm2_with_exact_weights(smol_folder):
    with Model(smol_folder) as model:
        tokens = model.tokenizer.encode(Path(json.__file__).read_text())[:512]
        assert len(tokens) == 512
        assert_close(
            all_logits(model, tokens, kv_type="f32"), their_logits(smol_folder, tokens), 1e-4
        )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "tie_word_embeddings": True, "num_key_value_heads": 6},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": YARN},
        {"rope_parameters": {**YARN, "attention_factor": 0.9, "beta_fast": 8.0, "truncate": False}},
        {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"model_type": "mistral", "sliding_window": None},
    ],
    ids=str,
)
def test_random_models(tmp_path, options):
    save_random_model(tmp_path, **options)
    tokens = some_tokens(300, 211)
    assert_close(
        all_logits(Model(tmp_path), tokens, kv_type="f32"), their_logits(tmp_path, tokens), 1e-4
    )


def test_the_older_spelling_of_rope_settings(tmp_path):
    save_random_model(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = some_tokens(100, 211)
    assert_close(
        all_logits(Model(tmp_path), tokens, kv_type="f32"), their_logits(tmp_path, tokens), 1e-4
    )


def assert_tokenizers_agree(ours, theirs):
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text).tolist() == ids
        assert ours.decode(ids, skip_special=True) == theirs.decode(ids, skip_special_tokens=True)
    for messages in CHATS if theirs.chat_template else ():
        for prompt in (True, False):
            ids = theirs.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]
            assert ours.encode_chat(messages, add_generation_prompt=prompt).tolist() == ids


def test_smollm2_ids(smol, smol_folder):
    # This class follows tokenizer.json. AutoTokenizer drops that file's step for digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(smol_folder)
    assert_tokenizers_agree(smol.tokenizer, theirs)
    longest = max(range(smol.n_vocab), key=lambda token: len(smol.tokenizer.token_bytes(token)))
    assert len(smol.tokenizer.token_bytes(longest)) > 32
    assert smol.tokenizer.decode([longest]) == theirs.decode([longest])
    auto = transformers.AutoTokenizer.from_pretrained(smol_folder)
    for messages in CHATS:
        expected = auto.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert smol.tokenizer.encode_chat(messages).tolist() == expected
    text = shared("wikitext-2-test-head.txt").read_text()
    assert smol.tokenizer.encode(text).tolist() == theirs.encode(text)


def test_smollm2_greedy_reply(smol_folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    with Model(smol_folder) as model:
        prompt = torch.tensor(model.tokenizer.encode_chat(CHATS[0]), dtype=torch.long)[None]
        expected = theirs.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
        assert llamacy.chat(model, CHATS[0], max_tokens=12).tokens.tolist() == expected.tolist()


def test_uncased_wordpiece_ids():
    ours = Tokenizer.from_gguf(shared("vocab/ggml-vocab-bert-bge.gguf"))
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2"
        )
    except OSError as error:
        pytest.skip(str(error))
    assert_tokenizers_agree(ours, theirs)
    assert theirs.unk_token_id not in ours.encode(TEXTS[4])


@pytest.mark.parametrize("legacy", [True, False])
def test_a_converted_sentencepiece_tokenizer(tmp_path, legacy):
    from transformers.tokenization_utils_base import generate_merges

    with llamacy.tensor.GGUFFile(shared("vocab/ggml-vocab-llama-spm.gguf")) as file:
        vocab = {token: i for i, token in enumerate(file.metadata["tokenizer.ggml.tokens"])}
    theirs = transformers.LlamaTokenizer(
        vocab, generate_merges(vocab), legacy=legacy, add_bos_token=True
    )
    theirs.chat_template = (
        "{% for m in messages %}{{ bos_token }}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
        "{{ m.content }}{% endfor %}"
    )
    save_random_model(tmp_path, vocab_size=32010)
    theirs.save_pretrained(tmp_path)
    assert_tokenizers_agree(Model(tmp_path).tokenizer, theirs)


def test_sampling_filters():
    from transformers.generation import logits_process as steps

    logits, history = 3 * np.random.RandomState(0).randn(1, 5000).astype("f4"), [[3, 7, 7, 100]]
    scores = torch.tensor(logits)
    for step in (
        steps.RepetitionPenaltyLogitsProcessor(1.3),
        steps.TemperatureLogitsWarper(1.4),
        steps.TopKLogitsWarper(200),
        steps.TopPLogitsWarper(0.8),
        steps.MinPLogitsWarper(0.03),
    ):
        scores = step(torch.tensor(history), scores)
    sampling = llamacy.Sampling(
        repeat_penalty=1.3, temperature=1.4, top_k=200, top_p=0.8, min_p=0.03
    )
    np.testing.assert_allclose(
        sampling.probs(logits[0], history=history[0]), scores.softmax(1)[0], 1e-5
    )
