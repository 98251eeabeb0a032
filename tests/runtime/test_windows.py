"""With swa_full=False, sliding-window layers free their old pages, and nothing else changes."""

import itertools
import sys

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model, UnsupportedError

from reference import families, tiny
from support import all_logits, assert_same_bits, snapshot, some_tokens

WINDOW = 70
TOKENS = some_tokens(400)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    with Model(families.write_family(tmp_path_factory.mktemp("gemma") / "m.gguf", "gemma3")) as m:
        yield m


def cache_bytes(context):
    return context.memory_usage()["cache"]["cpu"]


def both(model, tokens=TOKENS, **options):
    contexts = [Context(model, swa_full=full, **options) for full in (False, True)]
    for context in contexts:
        context.decode(tokens)
    return contexts


def assert_go_on_alike(freeing, full, seq_id=0):
    assert snapshot(freeing) == snapshot(full)
    batch = Batch(some_tokens(40, seed=5), seq_id=seq_id, output="all")
    assert_same_bits(freeing.decode(batch).logits, full.decode(batch).logits)


def replays(context, call):
    """Says whether a call on the memory replays tokens: only then is the abort callback asked."""
    asked = []
    context.set_abort_callback(lambda: asked.append(True))
    call()
    context.set_abort_callback(None)
    return bool(asked)


@pytest.mark.parametrize("window", [64, 100, 512])
@pytest.mark.parametrize("step", [None, 500, 37])
def test_at_16_windows_it_holds_under_30_percent(tmp_path, window, step):
    path = families.write_family(tmp_path / "m.gguf", "gemma3", attention__sliding_window=window)
    tokens, contexts = some_tokens(16 * window), []
    for full in (False, True):
        contexts.append(Context(Model(path), n_ctx=len(tokens) + 40, swa_full=full))
        for at in range(0, len(tokens), step or len(tokens)):
            contexts[-1].decode(tokens[at : at + (step or len(tokens))])
    freeing, full = contexts
    assert cache_bytes(freeing) <= 0.3 * cache_bytes(full)
    assert freeing.state_size() <= 0.3 * full.state_size()
    assert_go_on_alike(freeing, full)


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("n_ubatch", [1, 33, 512])
def test_the_same_bits_however_it_is_cut(gemma, kv_type, n_ubatch):
    actual = all_logits(gemma, TOKENS, kv_type=kv_type, n_ubatch=n_ubatch, swa_full=False)
    assert_same_bits(actual, all_logits(gemma, TOKENS, kv_type=kv_type))


def test_a_model_whose_every_layer_has_a_window_stays_flat(tmp_path):
    context = Context(Model(families.write_family(tmp_path / "m.gguf", "mistral")), swa_full=False)
    sizes = set()
    for token in some_tokens(900):
        context.decode([token])
        sizes.add(cache_bytes(context))
    assert max(sizes) == 4 * min(sizes)  # a window and its margin touch at most four pages


@pytest.mark.parametrize("length", [399, 384, 300, 71, 70, 32, 1])
def test_cutting_a_tail_gives_a_fresh_contexts_bits(gemma, length):
    freeing, fresh = Context(gemma, swa_full=False), Context(gemma, swa_full=False)
    freeing.decode(TOKENS)
    fresh.decode(TOKENS[:length])
    assert replays(freeing, lambda: freeing.memory.remove(0, length)) == (length < 384)
    assert cache_bytes(freeing) <= cache_bytes(fresh)
    assert_go_on_alike(freeing, fresh)


def test_a_fork_that_is_cut_goes_on_sharing(gemma):
    freeing, full = both(gemma, n_ctx=440)
    alone = cache_bytes(freeing)
    for context in (freeing, full):
        context.memory.copy(0, 1)
        context.memory.remove(1, 200)
    page = cache_bytes(full) // (6 * 13)  # of one layer
    assert cache_bytes(freeing) - alone <= 5 * 4 * page
    assert_go_on_alike(freeing, full, seq_id=1)


EDITS = {
    "a gap before the window": lambda m: m.remove(0, 4, 200),
    "a gap across its edge": lambda m: m.remove(0, 290, 341),
    "a gap within it": lambda m: m.remove(0, 350, 393),
    "an endless chat": lambda m: (m.remove(0, 4, 200), m.shift(0, 200, None, -196)),
    "the start comes back": lambda m: (m.remove(0, 40, 390), m.shift(0, 390, None, -350)),
    "a shift of everything": lambda m: m.shift(0, 0, None, 1000),
    "a division": lambda m: m.divide(0, 0, None, 3),
    "a gap and then a cut": lambda m: (m.remove(0, 300, 310), m.remove(0, 250)),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_give_the_full_caches_bits(gemma, name):
    freeing, full = both(gemma)
    for context in (freeing, full):
        context.memory.copy(0, 1)
        EDITS[name](context.memory)
        context.memory.defrag()
        context.set_state(context.get_state())
    assert_go_on_alike(freeing, full)
    assert_go_on_alike(freeing, full, seq_id=1)


def patched(context):
    context.decode(TOKENS, patch={"embed": {5: np.ones(context.model.n_embd)}})


def as_vectors(context):
    context.decode(Batch(embeddings=tiny.floats("rows", 400, context.model.n_embd)))


def under_another_adapter(context):
    context.decode(TOKENS)
    context.set_control_vector(tiny.floats("control", 6, context.model.n_embd))


def moved(context):
    context.decode(TOKENS)
    context.memory.shift(0, 0, None, 1)


@pytest.mark.parametrize("fill", [patched, as_vectors, under_another_adapter, moved])
def test_what_cannot_be_decoded_again_is_refused(gemma, fill):
    fill(context := Context(gemma, swa_full=False))
    before = context.get_state()
    for call in (lambda m: m.remove(0, 200), lambda m: m.divide(0, 0, None, 4)):
        with pytest.raises(UnsupportedError, match="swa_full=True"):
            call(context.memory)
        assert context.get_state() == before
    context.memory.remove(0, 390)
    context.memory.remove(0, 0, 1000)
    assert cache_bytes(context) == 0


def test_it_decodes_again_under_the_adapters_in_force(gemma):
    contexts = [Context(gemma, swa_full=full, output_embeddings=True) for full in (False, True)]
    for context in contexts:
        context.set_control_vector(tiny.floats("control", 6, gemma.n_embd))
        context.decode(TOKENS)
        context.memory.remove(0, 150)
    assert_go_on_alike(*contexts)


def test_limits_on_a_call_do_not_stop_decoding_again(gemma):
    context = Context(gemma, n_ctx=400, n_batch=50, swa_full=False)
    for at in range(0, 400, 50):
        context.decode(TOKENS[at : at + 50])
    context.memory.remove(0, 200)
    assert_same_bits(context.decode(TOKENS[200:201]).logits[0], all_logits(gemma, TOKENS)[200])


def test_an_abort_on_the_way_changes_nothing(gemma):
    context, _ = both(gemma)
    before = context.get_state()
    context.set_abort_callback(lambda: True)
    with pytest.raises(llamacy.AbortedError):
        context.memory.remove(0, 200)
    assert context.get_state() == before


@pytest.mark.parametrize("saved_full", [False, True])
@pytest.mark.parametrize("loaded_full", [False, True])
def test_state_moves_between_the_two_kinds(gemma, saved_full, loaded_full):
    saved, loaded = both(gemma)[saved_full], Context(gemma, swa_full=loaded_full)
    loaded.set_state(saved.get_state())
    assert (cache_bytes(loaded) < cache_bytes(saved)) == (saved_full and not loaded_full)
    for context in (saved, loaded):
        context.memory.remove(0, 150)
    assert_go_on_alike(loaded, saved)


def test_the_option_reads_back(gemma, model):
    assert Context(gemma).swa_full
    assert not Context(model, **vars(Context(gemma, swa_full=False).params)).swa_full
    with pytest.raises(TypeError, match="swa_full"):
        Context(gemma, swa_full="no")


def test_tasks_on_a_model_free_windows_and_still_share_prefixes(gemma, monkeypatch):
    from llamacy.runtime.executor import Executor

    prompts = [
        np.concatenate([TOKENS[:shared], some_tokens(150, seed=seed)])
        for seed, shared in enumerate([400, 400, 400, 250, 250, 100, 400], 1)
    ]
    full = Context(gemma, n_ctx=9999)
    expected = llamacy.generate(full, prompts, max_tokens=5)
    steps, run = [], Executor.run

    def counting(executor, step):
        steps.append((executor.params.swa_full, len(step.batch.seq_ids)))
        return run(executor, step)

    monkeypatch.setattr(Executor, "run", counting)
    replies = llamacy.generate(gemma, prompts, max_tokens=5)
    assert [r.tokens.tolist() for r in replies] == [r.tokens.tolist() for r in expected]
    assert not any(swa_full for swa_full, _ in steps)
    assert sum(count for _, count in steps) == full.perf.n_eval + full.perf.n_p_eval


@pytest.mark.parametrize("branch", [[0, 3], [250, 3]])
def test_many_branches_along_one_text_decode_it_once(gemma, monkeypatch, branch):
    """The branches sort before the text's next token in one case, and after it in the other."""
    from llamacy.runtime.executor import Executor

    text = some_tokens(2000)
    prompts = [text[:length] for length in range(20, len(text), 20)]
    full = Context(gemma, n_ctx=9999)
    expected = llamacy.score(full, prompts, [branch])
    counts, run = [], Executor.run

    def counting(executor, step):
        counts.append(len(step.batch.seq_ids))
        return run(executor, step)

    monkeypatch.setattr(Executor, "run", counting)
    assert np.array_equal(llamacy.score(gemma, prompts, [branch]), expected)
    assert sum(counts) <= full.perf.n_eval + full.perf.n_p_eval


@pytest.mark.parametrize("swa_full", [False, True])
def test_an_interrupt_at_any_point_of_a_decode_takes_it_back(gemma, swa_full):
    """Python raises a Ctrl-C as a function starts, or as a native one returns."""
    context = Context(gemma, swa_full=swa_full)
    context.decode(TOKENS)
    before, batch = context.get_state(), Batch(TOKENS[:100])
    for n_events in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, argument, events=events, n_events=n_events):
            if event in ("call", "c_return") and next(events) == n_events:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            context.decode(batch)
            break
        except KeyboardInterrupt:
            assert context.get_state() == before
        finally:
            sys.setprofile(None)
    assert n_events > 20


def test_an_edit_that_lacks_nothing_needs_no_threads(gemma):
    context, pool = Context(gemma, swa_full=False), llamacy.ThreadPool(1)
    context.decode(TOKENS)
    context.attach_threadpool(pool)
    pool.close()
    context.memory.remove(0, len(TOKENS) - 3)
    context.memory.shift(0, 0, None, 1)
    assert context.memory.positions(0)[-1] == len(TOKENS) - 3
