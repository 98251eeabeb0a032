"""Offsets, and looking tokens up by their spellings, against transformers."""

import pytest

from llamacy import Tokenizer
from llamacy._support.settings import Settings
from llamacy.formats.accounting import Ledger
from llamacy.formats.hf_tokenizer import tokenizer_metadata
from llamacy.tokenizer import pieces

from support import GRANITE, MINILM, SMOL, hub_folder

transformers = pytest.importorskip("transformers")

TEXTS = [
    "",
    " ",
    "Hello, world!",
    "  two  spaces\tand\n\n lines \r\n end  ",
    "The naïve café's résumé: Ångström, İstanbul, ﬁsh, e\u0301, ½ ß.",
    "東京は日本の首都です。한국어 ｆｕｌｌ　width",
    "👩‍👩‍👧 🎉🎉 a🙂b 🇩🇪 \u200b\x00 ͸ end",
    "x" * 150 + " 1234567",
]
PUBLISHED = [
    SMOL,
    GRANITE,
    MINILM,
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    "google/flan-t5-small",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "dslim/bert-base-NER",
]


def our_tokenizer(folder, n_vocab):
    metadata = tokenizer_metadata(Ledger(folder), Settings({"vocab_size": n_vocab}))
    return Tokenizer({k: tuple(v) if isinstance(v, list) else v for k, v in metadata.items()})


def assert_as_there(ours, theirs, monkeypatch):
    special = theirs.mask_token or theirs.eos_token
    for text in [*TEXTS, f"a {special}  b{special}"]:
        expected = theirs(text, return_offsets_mapping=True)
        ids, offsets = ours.encode_with_offsets(text, parse_special=True)
        assert ids.tolist() == expected.input_ids, text
        assert list(map(tuple, offsets.tolist())) == expected.offset_mapping, text
    for spelling, index in list(theirs.get_vocab().items())[:3000]:
        assert ours.token_id(spelling) == index
    assert len(ours) == len(theirs)

    monkeypatch.setattr(pieces, "PIECE_LENGTH", 400)
    long = " ".join(TEXTS) * 5
    expected = theirs(long, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    assert (
        list(map(tuple, ours.encode_with_offsets(long, add_special=False)[1].tolist())) == expected
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers(name, monkeypatch):
    # For SmolLM2, AutoTokenizer drops the step of tokenizer.json that parts digits.
    kind = transformers.PreTrainedTokenizerFast if name == SMOL else transformers.AutoTokenizer
    theirs = kind.from_pretrained(folder := hub_folder(name))
    assert_as_there(our_tokenizer(folder, len(theirs)), theirs, monkeypatch)


@pytest.mark.parametrize("byte_fallback", [True, False])
@pytest.mark.parametrize("scheme", ["sentencepiece", "first", "always", "never"])
def test_sentencepiece(tmp_path, scheme, byte_fallback, monkeypatch):
    import tokenizers
    from tokenizers import models, normalizers, pre_tokenizers

    tokens = ["<unk>", "<s>", "</s>", *"▁abcdeéhilnorst東", "▁▁", "▁a", "en", "end", "▁end", "ll"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)] * byte_fallback
    merges = [("▁", "▁"), ("▁", "a"), ("e", "n"), ("en", "d"), ("▁", "end"), ("l", "l")]
    ids = {token: index for index, token in enumerate(tokens)}
    library = tokenizers.Tokenizer(
        models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback)
    )
    if scheme == "sentencepiece":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        library.normalizer = normalizers.Sequence(steps)
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=library, **named)
    theirs.save_pretrained(tmp_path)
    if byte_fallback:
        assert_as_there(our_tokenizer(tmp_path, len(theirs)), theirs, monkeypatch)
        return
    # Such a vocabulary comes only from a GGUF file.
    metadata = {"model": "llama", "tokens": tuple(tokens), "add_bos_token": False}
    metadata |= {"merges": tuple(map(" ".join, merges)), "token_type": [2, 3, 3] + [1] * 22}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    ours = Tokenizer(metadata | {"tokenizer.llamacy.space_prefix": scheme})
    assert_as_there(ours, theirs, monkeypatch)


def test_a_token_is_not_found_by_its_text(smol):
    assert smol.tokenizer.token_id("Ġthe") == smol.tokenizer.encode(" the")[0]
    for spelling in (" the", "", "\ud800"):
        with pytest.raises(KeyError, match="no token is spelled"):
            smol.tokenizer.token_id(spelling)
