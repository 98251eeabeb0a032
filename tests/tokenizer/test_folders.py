"""Tokenizers from folders, against transformers and `tokenizers`."""

import json
import shutil

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

import llamacy
from llamacy import Model

from reference import tiny
from reference.checkpoints import save_random_model, transformers
from support import hub_folder, shared, vocabulary_file

TEXTS = [
    "Zorbamab is taken daily; ZORBAMAB, zorbamabs and (zorbamab).",
    "cat concat cat_ cat. <gap>  x  <gap>y",
    "Crème CAFÉ cafe\u0301 日本 12345",
    "def f():\n    return 1",
]
ADDED = [
    AddedToken("zorbamab", normalized=True),
    AddedToken("Café", normalized=False),
    AddedToken("cat", single_word=True, normalized=False),
    AddedToken("<gap>", lstrip=True, rstrip=True, normalized=False),
]


def ours_for(folder, size=60000):
    return Model(save_random_model(folder, hidden_size=12, vocab_size=size)).tokenizer


def trained_sentencepiece(scheme):
    theirs = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if scheme == "sentencepiece":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        theirs.normalizer = normalizers.Sequence(steps)
    else:
        theirs.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=["<unk>"], show_progress=False)
    theirs.train_from_iterator(TEXTS, trainer)
    return theirs


@pytest.mark.parametrize("kind", ["wordpiece", "byte-level", "sentencepiece", "first", "always"])
def test_the_flags_of_added_tokens(tmp_path, kind, smol_folder, minilm_folder):
    if folder := {"wordpiece": minilm_folder, "byte-level": smol_folder}.get(kind):
        theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
        theirs.no_padding()
    else:
        theirs = trained_sentencepiece(kind)
    theirs.add_tokens(ADDED)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = ours_for(tmp_path)
    for text in TEXTS:
        assert ours.encode(text).tolist() == theirs.encode(text).ids, text


@pytest.mark.parametrize(
    "changes",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"added_tokens_decoder": {"30522": {"content": "zorbamab", "normalized": True}}},
        {"extra_special_tokens": ["<gap>"]},
        {"gap_token": "<gap>"},
    ],
    ids=str,
)
def test_what_tokenizer_config_lays_over_the_tokenizer(tmp_path, minilm_folder, changes):
    transformers.AutoTokenizer.from_pretrained(minilm_folder).save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), ours_for(tmp_path)
    for text in TEXTS:
        assert ours.encode(text, parse_special=True).tolist() == theirs.encode(text)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((f"{name}Tokenizer", {}) for name in ("Bert", "GPT2", "Qwen2", "Roberta")),
        ("GPT2Tokenizer", {"add_bos_token": True}),
        ("GPT2Tokenizer", {"add_bos_token": True, "add_eos_token": True}),
    ],
)
def test_a_vocabulary_with_no_tokenizer_json(tmp_path, minilm_folder, kind, options):
    source = minilm_folder if "Bert" in kind else hub_folder("openai-community/gpt2")
    Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(tmp_path))
    if "Roberta" in kind:
        vocabulary = json.loads((tmp_path / "vocab.json").read_text())
        more = ("<s>", "</s>", "<unk>", "<pad>", "<mask>")
        vocabulary |= {token: len(vocabulary) + index for index, token in enumerate(more)}
        (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind} | options))
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), ours_for(tmp_path)
    for text in TEXTS:
        assert ours.encode(text).tolist() == theirs.encode(text)


def test_a_token_with_no_embedding_stays_text(tmp_path, smol_folder):
    theirs = transformers.AutoTokenizer.from_pretrained(smol_folder)
    expected = theirs.encode("a <pad>")
    theirs.add_special_tokens({"pad_token": "<pad>"})
    theirs.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="'<pad>'.*no embedding"):
        assert ours_for(tmp_path, 49152).encode("a <pad>", parse_special=True).tolist() == expected


def test_merging_is_skipped_for_whole_words_if_the_file_says_so(tmp_path, smol_folder):
    """gpt-oss has a known pre-tokenizer with this flag."""
    description = json.loads((smol_folder / "tokenizer.json").read_text())
    description["model"] |= {"ignore_merges": True, "merges": description["model"]["merges"][:99]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    theirs = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ours_for(tmp_path).encode(TEXTS[0]).tolist() == theirs.encode(TEXTS[0]).ids


def test_named_templates_and_tokens(tmp_path, smol_folder):
    theirs = transformers.AutoTokenizer.from_pretrained(
        smol_folder, extra_special_tokens={"turn_token": "<|im_start|>"}
    )
    theirs.chat_template = {"default": "{{ turn_token }}a", "tool_use": "{{ tools | tojson }}"}
    theirs.save_pretrained(tmp_path)
    ours, chat = ours_for(tmp_path), [{"role": "user", "content": "Hi"}]
    for tools in (None, [{"type": "function", "function": {"name": "tide"}}]):
        expected = theirs.apply_chat_template(chat, tools=tools)["input_ids"]
        assert ours.encode_chat(chat, tools=tools).tolist() == expected
    shutil.rmtree(tmp_path / "additional_chat_templates")
    with pytest.raises(ValueError, match="does not show the model the tool tide"):
        ours_for(tmp_path).encode_chat(chat, tools=tools)


# ---- Old and unusual GGUF files ----


def changed(path, **changes):
    metadata = llamacy.tensor.GGUFFile(path).metadata
    own = {f"tokenizer.ggml.{key.replace('__', '.')}": value for key, value in changes.items()}
    return llamacy.Tokenizer({**metadata, **own})


def test_old_sentencepiece_files_and_the_scheme_of_the_first_space():
    path = shared("vocab/ggml-vocab-llama-spm.gguf")
    bare = changed(path, bos_token_id=None, eos_token_id=None, add_bos_token=None)
    assert (bare.encode("Hello").tolist(), bare.eos_ids) == ([1, 15043], {2})
    for scheme, expected in (("first", [15043, 2, 10994]), ("never", [10994, 2, 10994])):
        tokenizer = changed(path, metaspace__prepend_scheme=scheme, add_bos_token=False)
        assert tokenizer.encode("Hello</s>Hello", parse_special=True).tolist() == expected


def test_gemma_4_has_its_bos_whatever_the_file_says():
    assert changed(vocabulary_file("gemma-4"), add_bos_token=False).encode("Hi")[0] == 2


def test_gemmas_turns_and_runs_of_spaces():
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<start_of_turn>": kinds.NORMAL, "▁▁": kinds.USER_DEFINED}
    tokens |= {"<end_of_turn>": kinds.NORMAL}
    values = {
        "model": "llama",
        "tokens": list(tokens),
        "token_type": list(map(int, tokens.values())),
    }
    values |= {"scores": [0] * 4, "add_space_prefix": False, "add_bos_token": False}
    tokenizer = llamacy.Tokenizer({f"tokenizer.ggml.{key}": x for key, x in values.items()})
    assert tokenizer.encode("<start_of_turn><end_of_turn>", parse_special=True).tolist() == [1, 3]
    assert (tokenizer.eos_ids, tokenizer.decode([2])) == ({3}, "  ")


def test_a_file_that_names_no_pre_tokenizer_runs_with_a_warning(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": None})
    with pytest.warns(UserWarning, match=r"tokenizer\.ggml\.pre"):
        assert Model(path).tokenizer.encode("a+1").tolist() == list(b"a+1")
