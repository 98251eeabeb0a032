import hashlib
import itertools
import signal
import threading

import numpy as np
import pytest

import llamacy
from llamacy import SGD, AdamW, Context, LoRA, Model, Trainer

from reference import llama, tiny
from support import ISAS, TESTS, all_logits, assert_close, assert_same_bits, some_tokens

TOKENS = some_tokens(90)
DATASET = [some_tokens(5 + 7 * index, seed=index) for index in range(7)]


def values(trainer):
    return np.concatenate([each.flat for each in (trainer._parameters, *trainer._moments)])


def with_lora(model, **options):
    return Trainer(
        model,
        lora=LoRA.new(model, rank=3, targets="*.weight"),
        **{"optimizer": AdamW(1e-2)} | options,
    )


def test_the_loss_is_that_of_plain_numpy(model, tiny_path):
    logits = llama.Llama(tiny_path).logits(TOKENS)
    losses = np.logaddexp.reduce(logits, 1)[:-1] - logits[range(89), TOKENS[1:]]
    trainer, labels = Trainer(model, optimizer=SGD(0)), np.where(np.arange(90) % 3, -100, TOKENS)
    assert trainer.step(TOKENS) == pytest.approx(losses.mean(), 1e-6)
    assert trainer.step(TOKENS, labels) == pytest.approx(losses[2::3].mean(), 1e-6)
    both = np.concatenate([losses[2::3], losses[:9]]).mean()
    assert trainer.evaluate([(TOKENS, labels), TOKENS[:10]]) == pytest.approx(both, 1e-6)
    assert trainer.step([TOKENS, TOKENS[:10]], [labels, TOKENS[:10]]) == pytest.approx(both, 1e-6)
    assert trainer.epoch([TOKENS[:10], (TOKENS, labels)]) == pytest.approx(both, 1e-6)
    assert (trainer.n_steps, trainer.n_epochs) == (5, 1)


@pytest.mark.parametrize("n_ctx", [50, 512])
def test_a_batch_is_the_mean_over_its_labels(model, n_ctx):
    trainer, counts = Trainer(model, n_ctx=n_ctx), [len(each) - 1 for each in DATASET]
    singly = [trainer.gradients(each) for each in DATASET]
    for name, gradient in trainer.gradients(DATASET).items():
        assert_close(gradient, np.average([each[name] for each in singly], 0, counts), 1e-5)


def test_the_same_bits_on_every_machine(mixed_path, monkeypatch):
    def digest(**options):
        trainer = with_lora(Model(mixed_path), **options)
        losses = [trainer.step(DATASET[:3]) for _ in range(2)]
        return hashlib.sha256(values(trainer).tobytes() + repr(losses).encode()).hexdigest()[:16]

    found = {digest(n_threads=1), digest(n_threads=5, recompute=True)}
    monkeypatch.setenv("LLAMACY_FUSION", "0")
    monkeypatch.setattr("llamacy.tensor.builder.fuse", None)  # so that any use of it fails
    for isa in ISAS:
        monkeypatch.setenv("LLAMACY_ISA", isa)
        found.add(digest())
    assert found == {"8af43868d4ce79cf"}


def test_recomputing_saves_memory_and_starts_when_it_is_short(tmp_path, monkeypatch):
    model, sizes = Model(tiny.write_llama(tmp_path / "deep.gguf", n_layer=12)), []
    for available in (10**12, 10**6):
        monkeypatch.setattr("llamacy.training.loss.available_memory", lambda room=available: room)
        trainer = Trainer(model)
        sizes.append((trainer.gradients(some_tokens(300)), trainer._context.scheduler.size))
    (kept, large), (recomputed, small) = sizes
    assert small < large / 2
    for name, gradient in kept.items():
        assert_same_bits(recomputed[name], gradient)


def test_neither_all_logits_nor_all_scores_are_held(tmp_path):
    model = Model(
        tiny.write_llama(
            tmp_path / "wide.gguf", n_vocab=4000, n_embd=8, n_ff=8, n_layer=1, n_head=1, n_kv_head=1
        )
    )
    trainer = Trainer(model, n_ctx=4000)
    trainer.step(some_tokens(4000))
    assert trainer._context.scheduler.size < 4000 * 4000 * 4 / 2


@pytest.mark.parametrize(
    "make",
    [
        with_lora,
        lambda m, **more: Trainer(m, optimizer=SGD(lambda n: 0.1 / (n + 1), momentum=0.9), **more),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(model, tmp_path, make):
    def save(step, loss):
        unbroken.save_checkpoint(tmp_path / str(step))

    unbroken = make(model, n_threads=1)
    losses = [unbroken.epoch(DATASET, batch_size=2, seed=5, on_step=save) for _ in range(2)]
    for step in (1, 4, 6):
        resumed = make(model, n_threads=1 + step)
        resumed.load_checkpoint(tmp_path / str(step))
        assert (resumed.n_steps, resumed.n_epochs) == (step, step // 4)
        assert [
            resumed.epoch(DATASET, batch_size=2, seed=5) for _ in range(2 - step // 4)
        ] == losses[step // 4 :]
        assert_same_bits(values(resumed), values(unbroken))


def test_epochs_are_shuffled_by_their_seed_and_number(model):
    def orders(seed):
        trainer, losses = Trainer(model, optimizer=SGD(0)), []
        for _ in range(2):
            trainer.epoch(DATASET, seed=seed, on_step=lambda step, loss: losses.append(loss))
        return losses[:7], losses[7:]

    first, second = orders(0)
    assert first != second
    assert sorted(first) == sorted(second)
    assert orders(0)[0] == first != orders(1)[0]


def golden_trainer(model):
    return Trainer(
        model, lora=LoRA.new(model, rank=1, targets="blk.0.attn_k.*"), optimizer=AdamW(0.1)
    )


def test_a_checkpoint_of_format_1(model, tmp_path):
    """The golden checkpoint was written after the third step of this epoch."""
    unbroken, resumed = golden_trainer(model), golden_trainer(model)
    resumed.load_checkpoint(TESTS / "golden" / "checkpoint-1.gguf")
    assert resumed.n_steps == 3
    assert resumed.epoch(DATASET) == unbroken.epoch(DATASET)
    assert_same_bits(values(resumed), values(unbroken))


def test_a_bad_checkpoint_changes_nothing(model, tiny_path, mixed_path, tmp_path):
    trainer, path = golden_trainer(model), tmp_path / "checkpoint"
    good, before = (TESTS / "golden" / "checkpoint-1.gguf").read_bytes(), values(trainer)
    for at in range(0, len(good) - 32, 7):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :]):
            path.write_bytes(bad)
            try:
                trainer.load_checkpoint(path)
            except llamacy.StateError:
                assert_same_bits(values(trainer), before)
            else:  # Padding, or a number's width.
                other = golden_trainer(model)
                other.load_checkpoint(TESTS / "golden" / "checkpoint-1.gguf")
                assert_same_bits(before := values(trainer), values(other))
    path.write_bytes(good)
    lora = LoRA.new(model, rank=1, alpha=2, targets="blk.0.attn_k.*")
    for other, reason in (
        (golden_trainer(Model(mixed_path)), "another model"),
        (Trainer(model), "another set of trained weights"),
        (Trainer(model, lora=lora), "another LoRA alpha"),
        (Trainer(model, lora=trainer.lora, optimizer=SGD()), "another kind of optimizer"),
    ):
        with pytest.raises(llamacy.StateError, match=reason):
            other.load_checkpoint(path)
    with pytest.raises(llamacy.StateError, match="not a training checkpoint"):
        trainer.load_checkpoint(tiny_path)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_its_file_and_the_merged_model_agree(tmp_path, tied):
    model = Model(
        tiny.write_llama(tmp_path / "base.gguf", tensors={"output.weight": None} if tied else {})
    )
    trainer, context, before = (
        with_lora(model),
        Context(model, kv_type="f32"),
        all_logits(model, TOKENS, kv_type="f32"),
    )
    context.set_lora(trainer.lora)
    losses = [trainer.step(TOKENS) for _ in range(5)]

    def logits(lora=None):
        if lora:
            context.clear_loras()
            context.set_lora(lora)
        context.memory.clear()
        return context.decode(llamacy.Batch(TOKENS, output="all")).logits

    np.testing.assert_array_equal(logits(), before)
    trained = logits(trainer.lora)
    loss = (np.logaddexp.reduce(trained, 1)[:-1] - trained[range(89), TOKENS[1:]]).mean()
    assert loss == pytest.approx(trainer.evaluate([TOKENS]), 1e-5)
    assert loss < losses[0] - 1
    trainer.lora.save(tmp_path / "lora.gguf")
    assert_same_bits(logits(loaded := LoRA.load(model, tmp_path / "lora.gguf")), trained)
    assert Trainer(model, lora=loaded).evaluate([TOKENS]) == trainer.evaluate([TOKENS])
    trainer.save(tmp_path / "merged.gguf")
    assert_close(all_logits(Model(tmp_path / "merged.gguf"), TOKENS, kv_type="f32"), trained, 1e-5)


def test_only_the_trainable_weights_change_and_only_in_the_trainer(mixed_path, tmp_path):
    model = Model(mixed_path)
    before, trainer = (
        all_logits(model, TOKENS),
        Trainer(model, trainable=["blk.1.ffn_*", "output_norm.*"]),
    )
    names = list(trainer.gradients(TOKENS))
    assert len(names) == 5
    trainer.step(TOKENS)
    assert_same_bits(all_logits(model, TOKENS), before)
    trainer.save(tmp_path / "trained.gguf")
    trained = Model(tmp_path / "trained.gguf")
    assert [
        name
        for name in model._handle.weights.entries
        if (trained.tensor(name) != model.tensor(name)).any()
    ] == names
    assert Trainer(trained).evaluate([TOKENS]) == trainer.evaluate([TOKENS])
    trainer.save(tmp_path / "small.gguf", quantize="q8_0")
    assert (
        llamacy.tensor.GGUFFile(tmp_path / "small.gguf").tensors["blk.1.ffn_up.weight"].kind.name
        == "q8_0"
    )


def test_only_the_assistants_turns_are_labelled(model):
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi <|im_end|>"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "Bye"},
    ]
    tokens = model.tokenizer.encode_chat(chat, add_generation_prompt=False)
    labels, text = np.full_like(tokens, -100), "".join(map(chr, tokens))
    for turn in ("Hello", ""):
        start = text.index(f"assistant\n{turn}{chr(tiny.IM_END)}") + len("assistant\n")
        labels[start : start + len(turn) + 1] = tokens[start : start + len(turn) + 1]
    trainer = Trainer(model)
    assert trainer.evaluate([chat]) == trainer.evaluate([(tokens, labels)]) == trainer.step(chat)


def test_a_template_that_moves_the_system_prompt_to_the_last_turn(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}]{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{% endfor %}"
    )
    model = Model(
        tiny.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template})
    )
    chat = [
        {"role": role, "content": text}
        for role, text in zip(["system", *["user", "assistant"] * 2], "SaAbB", strict=True)
    ]
    end, no = tiny.IM_END, -100
    tokens, labels = [*b"[a]A", end, *b"[Sb]B", end], [no, no, no, 65, end, no, no, no, no, 66, end]
    assert Trainer(model).evaluate([chat]) == Trainer(model).evaluate([(tokens, labels)])


def test_a_loss_that_is_not_finite_touches_nothing(model):
    trainer = Trainer(model, optimizer=SGD(1e30, momentum=0.5))
    trainer.step(TOKENS)
    before = values(trainer)
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        trainer.step(TOKENS)
    assert_same_bits(values(trainer), before)
    assert trainer.n_steps == 1


def test_ctrl_c_leaves_a_whole_number_of_steps(model):
    unbroken, broken = with_lora(model), with_lora(model)
    for _ in range(12):
        unbroken.epoch(DATASET)
    n_interrupts = 0
    for attempt in itertools.count():
        timer = threading.Timer(0.003 + 0.0007 * attempt, signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            while broken.n_epochs < 12:
                broken.epoch(DATASET)
            timer.cancel()
            timer.join()
            break
        except KeyboardInterrupt:
            n_interrupts += 1
    assert n_interrupts > 2
    assert_same_bits(values(broken), values(unbroken))


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [
        (some_tokens(65), llamacy.ContextFullError, "65 tokens, and n_ctx is 64"),
        ([5], ValueError, "nothing to learn"),
        (None, ValueError, "expected text"),
        ([1, 261], ValueError, "from 0 to 260"),
        (([1, 2], [1]), ValueError, "2 tokens, but the labels"),
        (([1, 2], [1, -1]), ValueError, "other than -100"),
        (([1, 2], [1, 2.5]), TypeError, "integers"),
        ([{"role": "user", "content": "Hi"}], ValueError, "no assistant turn"),
        (2.5, TypeError, ""),
    ],
)
def test_a_bad_item_is_named_before_any_work(model, item, error, message):
    trainer = Trainer(model, n_ctx=64)
    with pytest.raises(error, match=f"item at index 1: .*{message}"):
        trainer.epoch(["fine", item])
    assert trainer.n_steps == 0


def test_bad_arguments(model, t5_path, bert_path):
    for error, message, call in (
        (ValueError, "'nope' matches nothing", lambda: Trainer(model, trainable=["blk.*", "nope"])),
        (ValueError, "matches nothing", lambda: LoRA.new(model, targets="*norm*")),
        (ValueError, "not both", lambda: Trainer(model, lora=LoRA.new(model), trainable="*")),
        (ValueError, "rank", lambda: LoRA.new(model, rank=0)),
        (ValueError, "lr", lambda: AdamW(-1)),
        (ValueError, "below 1", lambda: AdamW(betas=(0.9, 1))),
        (ValueError, "lr", lambda: Trainer(model, optimizer=SGD(lambda step: np.nan)).step(TOKENS)),
        (ValueError, "empty", lambda: Trainer(model).epoch([])),
        (TypeError, "list of texts", lambda: Trainer(model).epoch("text")),
        (TypeError, "optimizer", lambda: Trainer(model, optimizer="adam")),
        (llamacy.UnsupportedError, "causal decoder-only", lambda: Trainer(Model(t5_path))),
        (llamacy.UnsupportedError, "causal decoder-only", lambda: Trainer(Model(bert_path))),
    ):
        with pytest.raises(error, match=message):
            call()


def test_lifetimes(tiny_path):
    before = llamacy.live_objects()
    model = Model(tiny_path)
    with_model = llamacy.live_objects()
    with_lora(model).step(TOKENS)
    assert llamacy.live_objects() == with_model
    trainer = Trainer(model, optimizer=SGD(lambda step: trainer.step(TOKENS)))
    with pytest.raises(llamacy.BusyError):
        trainer.step(TOKENS)
    model.close()
    with pytest.raises(llamacy.ClosedError):
        trainer.step(TOKENS)
    assert llamacy.live_objects() == before


def test_a_tuple_of_ids_and_labels_is_one_item(model):
    pair, trainer = ([1, 2, 3, 4], [9, 8, 7, 6]), Trainer(model, optimizer=SGD(0))
    assert trainer.step(pair) == trainer.step(*pair) != trainer.step(list(pair))
    with pytest.raises(TypeError, match="put a single one in a list"):
        trainer.evaluate(pair)


def test_only_an_optimizer_of_the_same_kind_may_take_over(model):
    changed, scheduled = (
        Trainer(model, optimizer=AdamW(rate)) for rate in (0.1, lambda step: [0.1, 0.01, 0][step])
    )
    assert changed.step("abc") == scheduled.step("abc")
    with pytest.raises(ValueError, match="another kind"):
        changed.optimizer = SGD()
    changed.optimizer = AdamW(0.01)
    assert [changed.step("abc") for _ in "12"] == [scheduled.step("abc") for _ in "12"]


def test_the_call_of_a_tool_is_learnt_where_it_replaces_the_content(tmp_path):
    template = tiny.CHATML.replace("message.content", "message.tool_calls or message.content")
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template})
    trainer, question = Trainer(llamacy.Model(path)), {"role": "user", "content": "Time?"}
    calling, saying = (
        trainer.evaluate([[question, {"role": "assistant", "content": "", key: "clock()"}]])
        for key in ("tool_calls", "content")
    )
    assert calling == saying
