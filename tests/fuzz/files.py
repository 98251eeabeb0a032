"""A fuzz target for each kind of file. Each returns whether its file was accepted."""

import functools
import hashlib
import json
import linecache
import shutil
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

import llamacy
from llamacy import Batch, Context, LoRA, Model, ModelFileError, StateError, UnsupportedError

from fuzz import damage
from fuzz.samples import TEXT
from fuzz.sanitized import TESTS

DAMAGED = Path("damaged.gguf")
_REFUSALS = (ModelFileError, UnsupportedError)


@functools.cache
def _keys_for(samples, architecture):
    """Every key that any sample has, as this architecture would spell it."""
    keys = {"split.count": 2, "general.alignment": 32, f"{architecture}.rope.dimension_count": 8}
    for path in sorted(samples.glob("model-*.gguf")):
        metadata = damage.parts_of(path)[0]
        own = metadata["general.architecture"]
        keys |= {k.replace(f"{own}.", f"{architecture}.", 1): v for k, v in metadata.items()}
    return list(keys.items())


def _use(model, random):
    context = Context(model, n_ctx=80, n_ubatch=32, kv_type=random.choice(["f16", "f32"]))
    tokens = [random.randrange(model.n_vocab) for _ in range(random.choice([1, 3, 35]))]
    for use in (
        lambda: context.encode(tokens),
        lambda: context.decode(Batch(tokens, output="all")),
        lambda: context.memory.remove(0, 2),
        lambda: context.memory.shift(0, 0, None, 3),
        lambda: context.set_state(context.get_state()),
        lambda: model.tokenizer.decode(model.tokenizer.encode(TEXT, parse_special=True)),
        lambda: model.tokenizer.decode(tokens),
        lambda: llamacy.chat(context, "Hi", max_tokens=2),
        random.choice(
            [
                lambda: llamacy.embed(model, TEXT, truncate=True),
                lambda: llamacy.rerank(model, "a", [TEXT]),
                lambda: llamacy.score(model, "a", TEXT),
                lambda: llamacy.Trainer(model, n_ctx=40).step(tokens),
                lambda: model.save("saved.gguf"),
                lambda: Model(DAMAGED, quantize="q4_k_m") if DAMAGED.exists() else None,
            ]
        ),
    ):
        with suppress(llamacy.LlamacyError, FloatingPointError):
            try:
                use()
            except ValueError as error:
                # NumPy's own errors say nothing of the model.
                if not is_deliberate(error):
                    raise


def is_deliberate(error):
    """Says whether an error came from a raise statement of ours or from the engine."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    name = frame.f_code.co_filename
    raised = linecache.getline(name, line).lstrip().startswith("raise")
    return name.endswith(".pxi") or (raised and "llamacy" in Path(name).parts)


def models(random, samples):
    """Opens a damaged GGUF file or Hugging Face folder."""
    shutil.rmtree("cache", ignore_errors=True)
    DAMAGED.unlink(missing_ok=True)
    source = random.choice(sorted(samples.glob("model-*.gguf")))
    if source.with_suffix(".hf").exists() and random.random() < 0.3:
        path = damage.folder_like(random, source.with_suffix(".hf"), Path("damaged"))
    else:
        metadata, tensors = damage.parts_of(source)
        keys = _keys_for(samples, metadata["general.architecture"])
        (path := DAMAGED).write_bytes(damage.gguf_like(random, metadata, tensors, keys))
    try:
        model = Model(path)
    except _REFUSALS:
        return False
    with model:
        _use(model, random)
    return True


@functools.cache
def _model(samples, name="plain"):
    return Model(samples / f"model-{name}.gguf")


@functools.cache
def _states(samples, name, kv_type):
    """Returns the saved state of all the sequences and of one, with shared pages and gaps."""
    context = Context(_model(samples, name), kv_type=kv_type, swa_full=False)
    if name == "t5":
        context.encode(Batch.from_sequences([[1] * 35, [2, 3]]))
    context.decode(Batch.from_sequences([range(60 if name == "windows" else 40), [5]]))
    context.memory.copy(0, 3)
    context.memory.copy(0, 4)
    context.decode(Batch([7, 8], seq_id=3))
    context.memory.remove(4, 3, None if name == "recurrent" else 9)
    return context.get_state(), context.get_state(3)


_FORMAT_1 = {
    ("plain", "f16"): "state-1-f16.bin",
    ("plain", "q8_0"): "state-1-q8_0.bin",
    ("t5", "f16"): "state-1-source.bin",
}


def state(random, samples):
    """Loads damaged state whose checksum is put right, so that it reaches the engine's checks."""
    name = random.choice(["plain", "t5", "windows", "recurrent"])
    kv_type = random.choice(["f32", "f16", "q8_0"])
    whole, one = _states(samples, name, kv_type)
    options = {"n_ctx": random.choice([70, 200]), "swa_full": random.random() < 0.5}
    context = Context(_model(samples, name), kv_type=kv_type, **options)
    context.set_state(whole)
    sound = [whole, one]
    if (name, kv_type) in _FORMAT_1:
        sound.append((TESTS / "golden" / _FORMAT_1[name, kv_type]).read_bytes())
    data = damage.bytes_in(random, random.choice(sound)[:-32], random.choice([99, 700, 1700, 0]))
    try:
        context.set_state(data + hashlib.sha256(data).digest(), random.choice([None, None, 0, 2]))
    except (StateError, llamacy.ContextFullError):
        assert context.get_state() == whole
        return False
    context.set_state(saved := context.get_state())
    assert context.get_state() == saved
    for seq_id in random.sample(range(5), 2):
        with suppress(llamacy.LlamacyError, ValueError):
            context.decode(Batch([1], seq_id=seq_id))
            context.memory.remove(seq_id, 1, random.choice([3, None]))
            context.memory.shift(seq_id, 3, None, -2)
    context.memory.defrag()
    context.memory.clear()
    assert context.memory.n_used == 0
    return True


def adapters(random, samples):
    """Opens a damaged LoRA file, PEFT folder or control vector."""
    context, path = Context(model := _model(samples)), DAMAGED
    kind = random.choice(["lora.gguf", "control.gguf", "peft"])
    if kind == "peft":
        path = damage.folder_like(random, samples / kind, Path("damaged"))
    else:
        path.write_bytes(damage.gguf_like(random, *damage.parts_of(samples / kind)))
    try:
        if kind == "control.gguf":
            context.set_control_vector(path)
        else:
            context.set_lora(lora := LoRA.load(model, path))
            lora.save("saved.gguf")
    except _REFUSALS:
        return False
    context.decode([1, 2, 3])
    return True


def _trainer(samples):
    lora = LoRA.new(_model(samples), rank=2, targets="blk.1.ffn_[du]*")
    return llamacy.Trainer(_model(samples), lora=lora, n_ctx=8, n_threads=1)


@functools.cache
def _checkpoint(samples):
    trainer, path = _trainer(samples), Path("checkpoint.gguf")
    trainer.epoch([[1, 2], [3, 4]], on_step=lambda n, _: n == 1 and trainer.save_checkpoint(path))
    return damage.parts_of(path)


def checkpoints(random, samples):
    """Loads a damaged checkpoint. Half have bad settings or values under a valid checksum."""
    metadata, tensors = map(dict, _checkpoint(samples))
    if random.random() < 0.5:
        DAMAGED.write_bytes(damage.gguf_like(random, metadata, tensors))
    else:
        settings = json.loads(metadata["llamacy-checkpoint.settings"])
        part = random.choice([*settings, "position"])
        text = json.dumps(settings | {part: damage.value_like(random, settings[part])})
        shape, kind, stored = tensors[name := random.choice(list(tensors))]
        tensors[name] = shape, kind, random.choice([stored, random.randbytes(len(stored))])
        checksum = zlib.crc32(b"".join([text.encode(), *(each[2] for each in tensors.values())]))
        metadata |= {"llamacy-checkpoint.settings": text, "llamacy-checkpoint.checksum": checksum}
        DAMAGED.write_bytes(b"".join(damage.gguf_bytes(metadata, tensors)))
    trainer = _trainer(samples)
    try:
        trainer.load_checkpoint(DAMAGED)
    except StateError:
        assert trainer.n_steps == 0
        return False
    with suppress(FloatingPointError):
        trainer.epoch([[1, 2], [3, 4]])
    return True
