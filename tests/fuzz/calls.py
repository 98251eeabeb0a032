"""Sequences of public calls, with arguments that are mostly sensible and sometimes not."""

import gc
import inspect
import math
from pathlib import Path

import numpy as np

import llamacy
from llamacy import Batch, Context, LoRA, Model
from llamacy import tensor as lt
from llamacy.runtime.memory import Memory

from fuzz.files import is_deliberate
from fuzz.samples import TEXT

ODD = [
    None,
    True,
    -1,
    0,
    1,
    2**31 - 1,
    2**31,
    2**63,
    2**70,
    -(2**40),
    0.5,
    1e300,
    math.nan,
    -math.inf,
]
ODD += ["", "*", "\0", "\ud800", b"a", [], [[]], [None], [-1], [2**31], [0.5], ["a"], [[1], [1, 2]]]
ODD += [(), {}, {1: 2}, {"a": None}, {1}, object(), int, np.int8(-3), np.float16(2), np.array(3)]
ODD += [
    np.zeros((0, 72)),
    np.zeros((2, 0)),
    np.ones((3, 72))[::-1, ::-1],
    np.arange(4, dtype=">i8"),
]
ODD += [np.full((2, 72), np.nan), np.array(["a"]), np.zeros((1, 1, 1)), np.array([1j])]

# A call may raise these errors. Any other is a finding.
_ERRORS = (llamacy.LlamacyError, TypeError, ValueError, IndexError, KeyError, OSError, MemoryError)
_ERRORS += (StopIteration, FloatingPointError, ModuleNotFoundError)
_TASKS = [llamacy.chat, llamacy.generate, llamacy.embed, llamacy.perplexity]
_TASKS += [llamacy.rerank, llamacy.score]
_MAKERS = [Context, Batch, Batch.from_sequences, LoRA.new, LoRA.load, llamacy.Sampling]
_MAKERS += [llamacy.ThreadPool, llamacy.Trainer, llamacy.AdamW, llamacy.SGD]
_TENSOR_LAYER = [getattr(lt, name) for name in lt.__all__ if name != "Tensor"]


class Session:
    """The objects that calls have made, and arguments by the name of their parameter."""

    def __init__(self, random, samples):
        self.random, self.samples, self.tensors = random, samples, random.random() < 0.3
        if self.tensors:
            self.objects = [backend := lt.Backend(), lt.Scheduler([backend]), lt.Graph()]
            self.objects.append(self.objects[-1].input("x", (None, 32)))
            self.width = 32
            return
        name = random.choice(["plain", "plain", "windows", "experts", "t5", "bert", "types-0"])
        model = Model(samples / f"model-{name}.gguf")
        context = Context(
            model,
            n_ctx=random.choice([40, 300]),
            n_ubatch=random.choice([1, 7, 512]),
            kv_type=random.choice(["f32", "f16", "q8_0"]),
            swa_full=random.random() < 0.3,
        )
        if name == "windows" and context.n_ctx > 100:
            context.decode(range(100))
        self.objects, self.width = [model, context, context.memory], model.n_embd

    def some(self, *kinds):
        found = [each for each in self.objects if isinstance(each, kinds)]
        return self.random.choice(found or [None])

    def ids(self):
        return [self.random.randrange(256) for _ in range(self.random.choice([1, 2, 3, 3, 33]))]

    def matrix(self, rows=None):
        rows = rows or self.random.choice([1, 2, 3, 3, 3, 32, 33])
        return np.random.default_rng(self.random.getrandbits(32)).normal(size=(rows, self.width))

    def meddle(self, *arguments):
        """A callback that makes a call of its own."""
        self.step(nested=True)
        return self.random.random() < 0.2

    def choices(self, name):
        some, ids, matrix, samples = self.some, self.ids, self.matrix, self.samples
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
        table = {
            "model": lambda: [some(Model)],
            "m": lambda: [some(Model, Context)],
            "lora": lambda: [some(LoRA)],
            "pool batch_pool": lambda: [some(llamacy.ThreadPool)],
            "sampling": lambda: [some(llamacy.Sampling)],
            "optimizer": lambda: [some(llamacy.AdamW, llamacy.SGD)],
            "batch": lambda: [some(Batch) or [1], ids()],
            "tokens ids history pos token_types indices labels": lambda: [ids(), [0, 1, 2]],
            "sequences dataset": lambda: [[ids(), ids()], [[1, 2], TEXT[:9], chat]],
            "prompts continuations texts documents": lambda: [ids(), "Hi", ["a", TEXT[:30]]],
            "text query stop regex prompt system": lambda: [TEXT[:20], "a", "(a|b){2}"],
            "messages": lambda: [chat, "Hi"],
            "seq_id src dst layers cpus": lambda: [0, 0, 1, 2, [0], [0, 1, 1]],
            "n_ctx n_batch n_ubatch n_seq_max": lambda: [2, 33, 64],
            "path": lambda: ["a", "b", samples / "lora.gguf", samples / "peft"],
            "folder": lambda: ["c", "a"],
            "capture": lambda: ["*", "layer.0.*"],
            "patch": lambda: [{"layer.0.out": {0: matrix()[0]}}],
            "vector": lambda: [matrix(2), samples / "control.gguf"],
            "embeddings hidden values array": lambda: [matrix(), some(lt.QuantizedArray)],
            "logits": lambda: [matrix()[0], matrix(), some(lt.Tensor)],
            "a b x y tensor seed": lambda: [some(lt.Tensor) or 1, some(lt.Tensor) or 2, matrix()],
            "w table": lambda: [some(lt.Tensor), some(lt.QuantizedArray), matrix()],
            "weight bias": lambda: [matrix()[0], some(lt.Tensor)],
            "variables": lambda: [[some(lt.Tensor)]],
            "data": lambda: [some(bytes), bytes(18)],
            "graph": lambda: [some(lt.Graph)],
            "backend": lambda: [some(lt.Backend)],
            "backends": lambda: [[some(lt.Backend)]],
            "shape": lambda: [(None, 32), (3, 32), (32,), ("n", 32), (2**28, 2**28), (1, 32)],
            "name": lambda: ["cpu", "x", "y", "z", "output_norm.weight"],
            "type quantize": lambda: ["q4_0", "q8_0", "f16", "q4_k", "q4_k_m"],
            "dtype": lambda: ["float32", "int32"],
            "kv_type": lambda: ["f32", "q8_0"],
            "pooling": lambda: ["mean", "last", "rank"],
            "output": lambda: ["all", "none", [True, False, True]],
            "targets trainable": lambda: ["blk.0.*", "*"],
            "logit_bias": lambda: [{1: -math.inf, 2: 5}],
            "json_schema": lambda: [{"type": "boolean"}],
            "tools": lambda: [[{"type": "function", "function": {"name": "f"}}], [], None],
            "tool_choice": lambda: ["auto", "none", "required", "f"],
            "draft": lambda: ["auto", None, some(Model)],
            "thinking": lambda: [None, True, False],
            "callback on_step progress": lambda: [self.meddle, None],
            "temperature top_p min_p lr eps scale strength momentum": lambda: [0.1, 0.9],
            "stream normalize truncate recompute causal_attn output_embeddings parse_special "
            "add_special skip_special approximate swa_full": lambda: [True, False],
        }
        found = [make for names, make in table.items() if name in names.split()]
        return found[0]() if found else [0, 1, 2, 3, 5]

    def argument(self, name):
        if self.random.random() < 0.07:
            return self.random.choice(self.random.choice([ODD, ODD, self.objects]))
        return self.random.choice(self.choices(name))

    def arguments_for(self, function):
        arguments = {}
        for each in inspect.signature(function).parameters.values():
            if each.kind == each.VAR_KEYWORD:
                graph = arguments.get("graph")
                for name in graph.inputs if isinstance(graph, lt.Graph) else ():
                    arguments[name] = self.argument("shape" if each.name == "shapes" else "values")
            elif each.default is each.empty or self.random.random() < 0.2:
                arguments[each.name] = self.argument(each.name)
        if "max_tokens" in inspect.signature(function).parameters:
            arguments.setdefault("max_tokens", 3)
        # The samples must stay as they are.
        if function.__name__.startswith("save") and isinstance(arguments.get("path"), Path):
            arguments["path"] = "a"
        return arguments

    def next_call(self):
        random = self.random
        if random.random() < 0.35:
            function = random.choice(_TENSOR_LAYER if self.tensors else _TASKS + _MAKERS)
            return function, self.arguments_for(function)
        owner = random.choice(self.objects + self.objects[1:3] * 2)
        public = [name for name in dir(owner) if name[0] != "_" or name == "__next__"]
        if isinstance(owner, bytes) or not public:
            return repr, (owner,)
        name = random.choice(public)
        if name == "close" and random.random() < 0.7:
            return repr, (owner,)
        if callable(getattr(type(owner), name, None)):
            return getattr(owner, name), self.arguments_for(getattr(owner, name))
        if name in ("n_threads", "n_threads_batch", "causal_attn", "output_embeddings") and (
            isinstance(owner, Context)
        ):
            return setattr, (owner, name, self.argument(name))
        return getattr, (owner, name)

    def step(self, nested=False):
        function, arguments = self.next_call()
        owner = getattr(function, "__self__", None)
        context = self.objects[1] if owner is self.objects[2] and not self.tensors else owner
        watched = isinstance(owner, Context | Memory) and isinstance(context, Context)
        watched = watched and not (nested or context.closed or context._handle.abort_callback)
        before = context.get_state() if watched else None
        try:
            result = function(**arguments) if isinstance(arguments, dict) else function(*arguments)
        except _ERRORS:
            assert not watched or context.get_state() == before, (function, arguments)
            return False
        except BaseException as error:
            if isinstance(error, OverflowError) and is_deliberate(error):
                return False
            raise AssertionError(f"{function} with {arguments!r:.1000}") from error
        if isinstance(result, bytes) or type(result).__module__.startswith("llamacy"):
            self.objects.append(result)
        return True


def calls(random, samples):
    """Makes sixty random calls, and checks that nothing is left alive afterwards."""
    before = llamacy.live_objects()
    session = Session(random, samples)
    share = sum(session.step() for _ in range(60)) / 60
    del session
    gc.collect()
    assert llamacy.live_objects() == before, llamacy.live_objects()
    return share
