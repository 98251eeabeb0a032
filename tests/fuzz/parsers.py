"""The targets of guided.py. Each has good inputs, and a function that fails on a fault."""

import hashlib
import json
import struct
from contextlib import suppress
from pathlib import Path

import llamacy
from llamacy import Batch, Context, Model, ModelFileError, StateError, UnsupportedError
from llamacy.architectures import families as all_families
from llamacy.chat.reply_formats import FORMATS
from llamacy.chat.reply_parser import ReplyParser

from fuzz.files import is_deliberate
from reference import families, tiny
from support import TESTS


def _small_llama(path, **options):
    sizes = {"n_embd": 8, "n_ff": 8, "n_layer": 1, "n_head": 2, "n_kv_head": 1, "head_size": 4}
    return tiny.write_llama(Path(path), **sizes | options)


class Gguf:
    """A whole file, which is opened and then run."""

    def __init__(self):
        list(all_families())  # What is imported later would not be instrumented.
        paths = [_small_llama("a.gguf", types=("F16",)), TESTS / "golden" / "conversion-4.gguf"]
        paths += [_small_llama("b.gguf", types=("Q4_0", "Q8_0"), n_embd=32, n_ff=32, head_size=16)]
        self.seeds = [path.read_bytes() for path in paths]

    def run(self, data):
        Path("input.gguf").write_bytes(data)
        try:
            model = Model("input.gguf", progress=False)
        except (ModelFileError, UnsupportedError):
            return
        try:
            with model, suppress(llamacy.LlamacyError):
                Context(model, n_ctx=8, n_threads=1).decode([0, 0])
                model.tokenizer.decode(model.tokenizer.encode_with_offsets("ab é</s>")[0])
        except ValueError as error:
            if not is_deliberate(error):
                raise


class State:
    """A byte that picks a context, and then state of either format without its checksum."""

    def __init__(self):
        window = {"attention__sliding_window": 3, "block_count": 2}
        plain, t5 = Model(tiny.write_llama(Path("a.gguf"))), Model(tiny.write_t5(Path("b.gguf")))
        windows = Model(families.write_family(Path("c.gguf"), "gemma2", **window))
        recurrent = Model(families.write_family(Path("d.gguf"), "lfm3"))
        kinds = [(plain, "f16"), (plain, "q8_0"), (t5, "f16"), (windows, "f16"), (recurrent, "f16")]
        options = {"n_ctx": 200, "swa_full": False, "n_threads": 1}
        self.contexts = [Context(model, kv_type=kind, **options) for model, kind in kinds]
        old = [(TESTS / "golden" / f"state-1-{name}.bin") for name in ("f16", "q8_0", "source")]
        states = [(index, path.read_bytes()) for index, path in enumerate(old)]
        for index, context in enumerate(self.contexts):
            if context.model is t5:
                context.encode(Batch.from_sequences([[1, 2], [3]]))
            context.decode(Batch.from_sequences([[1, 2, 3, 4], [5]]))
            context.memory.copy(0, 3)
            states.append((index, context.get_state()))
        self.seeds = [bytes([index]) + state[:-32] for index, state in states]
        self.run(self.seeds[0])  # This imports the reader of format 1 in time to be instrumented.

    def run(self, data):
        choice, data = int.from_bytes(data[:1], "little"), data[1:]
        context = self.contexts[choice % 128 % len(self.contexts)]
        context.memory.clear()
        try:
            context.set_state(data + hashlib.sha256(data).digest(), 2 if choice > 127 else None)
        except (StateError, llamacy.ContextFullError):
            assert context.memory.n_used == 0
            return
        context.set_state(saved := context.get_state())
        assert context.get_state() == saved
        with suppress(llamacy.LlamacyError, ValueError):
            context.memory.remove(3, 2, None)
            context.memory.shift(0, 1, None, 2)
            context.decode(Batch([1], seq_id=0))


class Packed:
    """Changes to the packed file of a model in many types: a length, then places and bytes."""

    def __init__(self):
        kinds = ("Q4_K", "IQ2_XS", "Q6_K", "IQ1_M", "TQ1_0", "IQ3_S", "MXFP4", "Q2_K", "IQ4_XS")
        sizes = {"n_embd": 256, "n_ff": 256, "n_head": 1, "head_size": 256, "n_vocab": 32}
        self.path = _small_llama("a.gguf", types=kinds, **sizes)
        Model(self.path, mmap=True).close()
        (self.packed,) = Path("cache").glob("*.packed")
        self.good = self.packed.read_bytes()
        self.seeds = [bytes(4), bytes(4) + struct.pack("<iB", -9, 1), bytes(range(200))]

    def run(self, data):
        changed = bytearray(self.good)
        for place, byte in struct.iter_unpack("<iB", data[4:][: len(data[4:]) // 5 * 5]):
            changed[place % len(changed)] = byte
        n_cut = int.from_bytes(data[1:4], "little") if data[:1] == b"\1" else 0
        self.packed.unlink(missing_ok=True)
        self.packed.write_bytes(changed[: max(len(changed) - n_cut, 0)])
        with Model(self.path, mmap=True, progress=False) as model:
            assert self.packed.stat().st_size == len(self.good)
            Context(model, n_ctx=8, n_threads=1).decode([1])


class Replies:
    """Bytes that pick a format and the length of the pieces, and then the text of a reply."""

    def __init__(self):
        self.formats = list(FORMATS.values())
        self.tools = {"f": {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}}
        arguments = [
            json.dumps({"a": 'é"', "n": [1, None]}),
            'a="x", n=-1.5e3, b={"c": (True,)}',
            'a:<|"|>x<|"|>,n:[1,{b:true}]',
            "<parameter=a>\nx\n</parameter>\n<parameter=n>\n1\n</parameter>\n",
        ]
        self.seeds = [
            bytes([index, 3])
            + f"{each.opens}a{each.closes} b {form.start}{call}{form.end}".encode()
            for index, each in enumerate(self.formats)
            for form in each.calls
            for given in arguments
            for call in [form.call.replace("$name", "f").replace("$arguments", given)]
        ]

    def parts(self, choice, pieces):
        parser = ReplyParser(
            self.formats[choice % 128 % len(self.formats)], self.tools, choice > 127
        )
        parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
        texts = ["".join(v for k, v in parts if k == kind) for kind in ("content", "reasoning")]
        return texts, [repr(value) for kind, value in parts if kind == "call"]

    def run(self, data):
        if len(data) > 2:
            text, size = data[2:].decode(errors="replace"), 1 + data[1] % 16
            pieces = [text[at : at + size] for at in range(0, len(text), size)]
            assert self.parts(data[0], pieces) == self.parts(data[0], [text])


TARGETS = {each.__name__.lower(): each for each in (Gguf, State, Packed, Replies)}
