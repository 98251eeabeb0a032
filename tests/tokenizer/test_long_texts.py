"""A long text is tokenised in pieces, with the ids of one whole call."""

import random

import pytest

import llamacy
from llamacy import Model, Tokenizer
from llamacy.tokenizer import pieces

from support import hub_folder, run_python, shared, vocabulary_file

BITS = [
    *("word", "We", "'ll", "'s", "_", "__", "-", "...", "/", "1", "23", "4567", "é", "e\u0301"),
    *(" ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "日本", "。", "किताब", "😀"),
    *("<s>", "</s>", "<|endoftext|>", "<|end|>", "[SEP]", "<turn|>", "</b>", "> </", "▁"),
]
NAMES = ["gpt-2", "falcon", "deepseek-coder", "llama-bpe", "qwen35", "starcoder"]
NAMES += ["llama-spm", "phi-3", "gemma-4", "bert-bge", "t5"]


def awkward_text(length):
    chooser = random.Random(0)
    repeats = chooser.choices([1, 2, 200], [90, 9, 1], k=length)
    return "".join("".join(chooser.choices(BITS, k=2)) * count for count in repeats)


@pytest.mark.parametrize("name", NAMES)
def test_the_ids_do_not_depend_on_the_cuts(name, monkeypatch):
    if name == "t5":
        tokenizer = Model(hub_folder("google/flan-t5-small")).tokenizer
    else:
        tokenizer = Tokenizer.from_gguf(vocabulary_file(name))
    text = awkward_text(4000) + shared("wikitext-2-test-head.txt").read_text()[:9000]
    for parse_special in (False, True):
        monkeypatch.setattr(pieces, "PIECE_LENGTH", len(text))
        whole = tokenizer.encode(text, parse_special=parse_special).tolist()
        monkeypatch.setattr(pieces, "PIECE_LENGTH", 211)
        assert tokenizer.encode(text, parse_special=parse_special).tolist() == whole
    assert len(list(tokenizer._codec.encode_in_pieces(text, True))) > 80


def test_pieces_have_the_ids_that_the_library_gives_the_whole(smol, smol_folder):
    from tokenizers import Tokenizer

    text = shared("wikitext-2-test-head.txt").read_text()[:200_000]
    theirs = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    assert smol.tokenizer.encode(text).tolist() == theirs.encode(text).ids


def test_a_text_with_no_breaks_has_a_limit(model):
    with pytest.raises(ValueError, match="no break between words for more than the limit"):
        model.tokenizer.encode("a" * (pieces.MAX_PIECE_LENGTH + 99_999))
    with pytest.raises(ValueError, match="surrogate at index 99999"):
        model.tokenizer.encode("ab " * 33_333 + "\ud800")


def test_truncating_reads_only_the_start(bert_path):
    """The end of this text could not be encoded."""
    model, text = Model(bert_path), "a b " * 99_999
    ours = llamacy.embed(model, text + "\ud800", truncate=True)
    assert (ours == llamacy.embed(model, text[:9999], truncate=True)).all()


@pytest.mark.parametrize("megabytes", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_memory_stays_small_and_signals_are_noticed(smol_folder, megabytes):
    code = """
        import llamacy, resource, signal, sys, time
        tokenizer = llamacy.Model(sys.argv[1], quantize="q8_0").tokenizer
        line = "Some plain words, 12.\\n"
        n_each, count = len(tokenizer.encode(line)), int(sys.argv[2]) * 10**6 // len(line)
        before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        text = line * count
        signal.signal(signal.SIGVTALRM, lambda *_: times.append(time.process_time()))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
        assert len(tokenizer.encode(text)) == n_each * count
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000)
        print(max(b - a for a, b in zip(times, times[1:])))
    """
    done = run_python(code, smol_folder, megabytes, timeout=600)
    assert done.returncode == 0, done.stderr
    growth, longest_cpu_seconds = map(float, done.stdout.split())
    assert growth < 8 * megabytes
    assert longest_cpu_seconds < 0.2
