"""Ways to damage bytes, JSON, folders and GGUF files. `random` is a random.Random."""

import copy
import functools
import json
import math
import shutil
import struct

import gguf
import numpy as np

EDGES = [0, 1, 2, 3, 7, 31, 32, 33, 64, 255, 256, 257, 4096, 4097, 65536, 2**20, 2**24, 2**28]
EDGES += [2**28 + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**64 - 1, -1, -(2**31)]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-45, 1e-30, 1e30, 3e38, 1e300, math.inf, -math.inf, math.nan]
WORDS = [
    "",
    " ",
    "\0",
    "a" * 5000,
    "<s>",
    "<0x41>",
    "▁",
    "(",
    "(.*)*x",
    "../x",
    "{{",
    "{{ 1 / 0 }}",
]
WORDS += ["llama", "gpt2", "bert", "t5", "phi3", "gemma3", "qwen3moe", "yarn", "linear", "longrope"]
WORDS += ["\ud800", "llama3", "deepseek-coder", "tekken"]

_NUMBERS = dict(zip("BbHhIif?QqdlL", (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 11, 10), strict=True))


def bytes_in(random, data, end=None):
    """Returns `data` with a few random changes, made before the offset `end`."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, width = random.randint(0, end or len(data)), random.choice([1, 2, 4, 4, 8])
        at -= at % random.choice([1, 4])
        old, other = int.from_bytes(data[at : at + width], "little"), random.randint(0, len(data))
        new = random.choice([old + 1, old - 1, old ^ 1 << random.randrange(8 * width), None])
        new = random.choice(EDGES) if new is None else new
        match random.randrange(12):
            case 0:
                del data[random.choice([at, other]) :]
            case 1:
                data[at : at + width] = data[other : other + random.choice([0, width, 24])]
            case _:
                data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data)


def _scalar(random, like):
    if random.random() < 0.15:
        like = random.choice([0, 0.0, "", True])
    if isinstance(like, bool):
        return not like
    if isinstance(like, int):
        return random.choice(random.choice([EDGES, [like + 1, like - 1, like * 2, like // 2]]))
    return random.choice(FLOATS if isinstance(like, float) else WORDS)


def value_like(random, value):
    """Returns a copy of a JSON value with one random change somewhere inside it."""
    if random.random() < 0.04:
        return random.choice([[], [1, 2], ["a"], [[1], [2]], [0.5] * 3, {}, {"a": 1}, None, 1, ""])
    if not isinstance(value, list | dict) or not value:
        return _scalar(random, value)
    value = copy.copy(value)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    match random.randrange(8):
        case 0:
            del value[key]
        case 1 if isinstance(value, dict):
            value[random.choice(WORDS)] = value[key]
        case 1:
            value.append(value[key])
        case 2 if isinstance(value, list):
            value = [_scalar(random, value[key])] * len(value)
        case _:
            value[key] = value_like(random, value[key])
    return value


def folder_like(random, source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    files = sorted(path for path in target.rglob("*") if path.is_file())
    for path in random.choices(files + sorted(target.glob("*config.json")), k=random.randint(1, 2)):
        data = (source / path.relative_to(target)).read_bytes()
        if path.suffix == ".json":
            text = json.dumps(value_like(random, json.loads(data))).encode()
            path.write_bytes(bytes_in(random, data) if random.random() < 0.1 else text)
        else:
            path.write_bytes(_safetensors_like(random, data))
    if random.random() < 0.05:
        random.choice(files).unlink()
    return target


def _safetensors_like(random, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header[random.choice([name for name in header if name != "__metadata__"])]
    size = math.prod(entry["shape"])
    entry["shape"] = random.choice(
        [[size], [1, size], [size, 1], [1, 1, size], entry["shape"][::-1]]
    )
    text = json.dumps(header).encode()
    reshaped = struct.pack("<Q", len(text)) + text + data[end:]
    return reshaped if random.random() < 0.7 else bytes_in(random, data, end)


@functools.cache
def parts_of(path):
    """Returns a GGUF file's metadata, and each tensor's shape (innermost first), type and bytes."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    for key in metadata.keys() & {"tokenizer.ggml.precompiled_charsmap"}:
        metadata[key] = bytes(metadata[key])
    tensors = {
        each.name: (each.shape.tolist(), int(each.tensor_type), each.data.tobytes())
        for each in reader.tensors
    }
    return metadata, tensors


def _encoded(value):
    """Returns the GGUF type and bytes of a metadata value, however unusual it is."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(data := value.encode(errors="surrogatepass"))) + data
    if isinstance(value, bytes):
        return 9, struct.pack("<IQ", 0, len(value)) + value
    if isinstance(value, list):
        items = [_encoded(each) for each in value] or [(5, b"")]
        same = [data if kind == items[0][0] else items[0][1] for kind, data in items]
        return 9, struct.pack("<IQ", items[0][0], len(value)) + b"".join(same)
    value = value if isinstance(value, int | float) else False
    code = {bool: "?", float: "d"}.get(type(value)) or ("q" if value < 2**63 else "Q")
    return _NUMBERS[code], struct.pack(f"<{code}", value % 2**64 if code == "Q" else value)


def gguf_bytes(metadata, tensors):
    """The header and the data. A tensor's bytes are repeated or cut to suit its shape."""
    header, data = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))], bytearray()
    for key, value in metadata.items():
        kind, encoded = _encoded(value)
        header += [_encoded(key)[1], struct.pack("<I", kind), encoded]
    for name, (shape, kind, stored) in tensors.items():
        shape = [each % 2**64 for each in shape]
        header += [_encoded(name)[1], struct.pack(f"<I{len(shape)}Q", len(shape), *shape)]
        header.append(struct.pack("<IQ", kind, len(data)))
        length, n_bytes = gguf.GGML_QUANT_SIZES.get(kind, (1, 4))
        size = math.prod(shape) // length * n_bytes
        data += np.resize(np.frombuffer(stored, "u1"), size if size < 1 << 20 else 0).tobytes()
        data += bytes(-len(data) % 32)
    joined = b"".join(header)
    return joined + bytes(-len(joined) % 32), bytes(data)


def _resize(random, metadata, tensors):
    """Changes one size everywhere, which often leaves a model that runs."""
    sizes = sorted({size for shape, _, _ in tensors.values() for size in shape})
    old = random.choice(sizes or [1])
    new = random.choice([1, 2, 3, 6, 31, 32, 33, 96, 256, 257, 512, old * 2, old // 2, old + 1])
    metadata.update({k: new for k, v in metadata.items() if type(v) is int and v == old})
    for name, (shape, *rest) in tensors.items():
        tensors[name] = ([new if size == old else size for size in shape], *rest)


def _change_tensor(random, tensors):
    shape, kind, stored = tensors[name := random.choice(list(tensors))]
    match random.randrange(6):
        case 0:
            del tensors[name]
        case 1:
            renamed = [name.replace("weight", "bias"), name.replace("0", "9"), "rope_freqs.weight"]
            tensors[random.choice(renamed)] = (random.choice([shape, shape[1:], [10]]), 0, stored)
        case 2:
            tensors[name] = (shape, random.randrange(45), stored)
        case 3:
            tensors[name] = (shape, kind, random.choice([b"\xff", b"\x7f", random.randbytes(97)]))
        case _:
            shapes = [shape[::-1], [*shape, 1], shape[1:], [random.choice(EDGES), *shape[1:]]]
            tensors[name] = (random.choice([*shapes, [*shape[:-1], 1]]), kind, stored)


def gguf_like(random, metadata, tensors, more_keys=()):
    """Returns the bytes of a GGUF file like this one, with a few random changes.

    `more_keys` has pairs of a key that might be added, and a usual value for it.
    """
    metadata, tensors, way = dict(metadata), dict(tensors), None
    for _ in range(random.choice([1, 1, 2, 4])):
        way = random.choice(
            ["bytes", "key", "key", "key", "add", "add", "size", "tensor", "tensor"]
        )
        if way == "key" and metadata:
            key = random.choice(list(metadata))
            old = metadata.pop(key)
            new = bytes_in(random, old) if isinstance(old, bytes) else value_like(random, old)
            metadata |= {key: new} if random.random() < 0.9 else {}
        elif way == "add" and more_keys:
            key, usual = random.choice(more_keys)
            metadata[key] = random.choice([usual, value_like(random, usual)])
        elif way == "size":
            _resize(random, metadata, tensors)
        elif way == "tensor" and tensors:
            _change_tensor(random, tensors)
    header, data = gguf_bytes(metadata, tensors)
    return bytes_in(random, header + data, len(header)) if way == "bytes" else header + data
