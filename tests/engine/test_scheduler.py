"""The scheduler, stepped by hand through arrivals, cancellations, outside changes and Ctrl-C."""

import itertools
import sys
from dataclasses import dataclass
from random import Random

import pytest

import llamacy
from llamacy import Context, Model, Sampling
from llamacy.engine import running
from llamacy.tasks.embedding import embed_task
from llamacy.tasks.generation import generate_task
from llamacy.tasks.workspace import loop_of

from fuzz.requests import alone, bits, random_lora, random_options, random_prompt
from reference import families


@pytest.fixture(scope="module")
def paths(tiny_path, t5_path, tmp_path_factory):
    gemma = families.write_family(
        tmp_path_factory.mktemp("gemma") / "m.gguf", "gemma3", untied=True
    )
    hybrid = families.write_family(gemma.with_name("hybrid.gguf"), "qwen35", untied=True)
    return {"plain": tiny_path, "windowed": gemma, "t5": t5_path, "recurrent": hybrid}


@dataclass
class Caller:
    """A task that the test moves along by hand, in place of a waiting thread."""

    task: object
    expected: object
    call: object = None

    def has_finished(self):
        if self.call and not self.call.has_news:
            return False
        try:
            self.call = next(self.task)
        except StopIteration as end:
            result = end.value
        else:
            return False
        assert bits(result) == bits(self.expected())
        return True


def new_caller(random, context, loras, regexes):
    model, n_ctx = context.model, context.n_ctx
    prompts = [random_prompt(random, n_ctx - 10) for _ in range(random.choice([1, 1, 4]))]
    if random.random() < 0.1:
        return Caller(
            embed_task(context, prompts), lambda: alone(model, n_ctx, llamacy.embed, prompts)
        )
    options = random_options(random, model, loras, regexes)
    return Caller(
        generate_task(context, prompts, **options),
        lambda: [alone(model, n_ctx, llamacy.generate, prompt, **options) for prompt in prompts],
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["plain", "windowed", "t5", "recurrent"])
def test_every_reply_has_its_solo_bits_whatever_happens(paths, kind, seed, monkeypatch):
    pytest.importorskip("llguidance")
    random, model, happened = Random(seed), Model(paths[kind]), set()
    context = Context(
        model, n_ctx=random.choice([130, 200]), n_seq_max=[None, 3][seed % 3 == 2], swa_full=False
    )
    scheduler = loop_of(context).scheduler
    loras = [random_lora(model, 0), random_lora(model, 1), random_lora(model, 2, targets="*_v.*")]
    make_room, step = running.RunningBatch.make_room, running.RunningBatch.step

    def noting_drops(batch):
        dropped = make_room(batch)
        happened.update("dropped a reply" for member in dropped if member.request.n_generated)
        return dropped

    def noting_mixtures(batch, cancelled):
        if len({member.adapters.hash for member in batch.members}) > 1:
            happened.add("mixed adapters")
        return step(batch, cancelled)

    monkeypatch.setattr(running.RunningBatch, "make_room", noting_drops)
    monkeypatch.setattr(running.RunningBatch, "step", noting_mixtures)
    callers, n_finished = [], 0
    while n_finished < (60 if "dropped a reply" in happened or kind == "t5" else 300):
        luck = random.random()
        if not callers or (luck < 0.3 and len(callers) < 10):
            callers.append(new_caller(random, context, loras, ["[a-c]{2,30}x", "yes|no"]))
        elif luck < 0.31:
            callers.pop(random.randrange(len(callers))).task.close()
        elif luck > 0.99:
            context.memory.remove(
                random.randrange(3), random.choice([0, 0, 20]) * (kind == "plain")
            )
        scheduler.step()
        scheduler.check()
        assert context.memory.n_used <= context.n_ctx
        finished = [caller for caller in callers if caller.has_finished()]
        callers = [caller for caller in callers if caller not in finished]
        n_finished += len(finished)
    assert "mixed adapters" in happened
    assert "dropped a reply" in happened or kind == "t5"  # its prompts fill the cache first


def test_the_integrity_check_sees_a_wrong_index(model):
    context = Context(model)
    llamacy.generate(context, ["abc", "abd"], max_tokens=2)
    scheduler = loop_of(context).scheduler
    scheduler.check()
    scheduler._batch.cache._entries[0].n_cached -= 1
    with pytest.raises(AssertionError, match="other tokens"):
        scheduler.check()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_of_one_call_leaves_another_right(model):
    """Python raises a Ctrl-C as a function starts, or as a native one returns."""
    never_end = dict.fromkeys(model.tokenizer.eos_ids, float("-inf"))
    sampling = Sampling(temperature=1, seed=1, logit_bias=never_end)
    options = {"max_tokens": 4, "sampling": sampling, "logprobs": 1}
    expected = llamacy.generate(model, "abc", **options)
    for n_events in itertools.count():
        context, events = Context(model, n_threads=1), itertools.count()
        stream = llamacy.generate(context, "abc", stream=True, **options)
        pieces = [next(stream)]

        def interrupt(frame, event, argument, events=events, n_events=n_events):
            if event in ("call", "c_return") and next(events) == n_events:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            llamacy.generate(context, [97, 98, 100], **options)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert "".join([*pieces, *stream]) == expected.text, n_events
        assert bits(stream.result) == bits(expected), n_events
        if next(events) <= n_events:
            break
    assert n_events > 500
