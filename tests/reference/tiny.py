"""Small GGUF files. Their bytes come from a hash, so they are the same on every machine."""

import hashlib
import itertools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_1", "Q2_K"),
    *("Q3_K", "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"),
    *("IQ1_M", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"),
)
MIXED = {
    "types": TYPES[:9],
    "n_embd": 256,
    "n_ff": 256,
    "n_head": 4,
    "n_kv_head": 2,
    "head_size": 64,
}

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ("<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>")
BOS, IM_START, IM_END, END_OF_TEXT, EOT = range(256, 261)

# Where each type keeps its float16 factors, and a size for them that gives weights of about 1.
_FACTORS = {
    "Q8_0": ([0], 1 / 64),
    "Q4_0": ([0], 1 / 4),
    "Q5_0": ([0], 1 / 8),
    "Q4_K": ([0, 2], [1 / 200, 1 / 28]),
    "Q5_K": ([0, 2], [1 / 400, 1 / 28]),
    "Q6_K": ([208], 1 / 1200),
    "Q4_1": ([0, 2], [1 / 4, -2]),
    "Q5_1": ([0, 2], [1 / 8, -2]),
    "Q2_K": ([80, 82], [1 / 8, 1 / 6]),
    "Q3_K": ([108], 1 / 40),
    "IQ4_NL": ([0], 1 / 64),
    "IQ4_XS": ([0], 1 / 1200),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), ([0], 1 / 50)),
    **dict.fromkeys(("IQ3_XXS", "IQ3_S"), ([0], 1 / 120)),
    "IQ1_S": ([0], 1 / 8),
    "TQ1_0": ([52], 1),
    "TQ2_0": ([64], 1),
    # Their scales are not float16 at one place, and are set in weight_bytes.
    **dict.fromkeys(("IQ1_M", "MXFP4", "NVFP4"), ([], [])),
}


def noise(label, *shape):
    return np.frombuffer(
        hashlib.shake_128(label.encode()).digest(int(np.prod(shape))), "u1"
    ).reshape(shape)


def floats(label, *shape):
    """Returns pseudo-random floats, uniform from -2 to 2, which depend only on `label`."""
    return (noise(label, *shape, 2).view("<i2")[..., 0] / 2**14).astype(np.float32)


def weight_bytes(label, kind, rows, cols, size=1.0):
    """A matrix of any type, as GGUF's bytes. Every code and scale can occur."""
    if kind not in _FACTORS:
        return gguf.quantize(floats(label, rows, cols) * np.float32(size), Type[kind]).view("u1")
    length, n_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = noise(label, rows, cols // length, n_bytes).copy()
    offsets, factors = _FACTORS[kind]
    for offset, factor in zip(offsets, np.atleast_1d(factors), strict=True):
        values = (1 + floats(f"{label} {offset}", rows, cols // length, 1) / 8).astype(float)
        blocks[..., offset : offset + 2] = (values * factor * size).astype("<f2").view("u1")
    if kind == "IQ1_M":
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x20
    if kind == "MXFP4":
        blocks[..., 0] = 122 + blocks[..., 0] % 6
    return blocks.reshape(rows, -1)


def dequantize(data, kind):
    return gguf.dequantize(data, Type[kind]).astype(np.float32)


def spell(data):
    """Returns bytes as a byte-level vocabulary spells them."""
    plain = [b for b in range(256) if chr(b).isprintable() and b != 32]
    moved = [b for b in range(256) if b not in plain]
    return "".join(chr(b if b in plain else 256 + moved.index(b)) for b in data)


def vocabulary(pieces=()):
    """Returns the metadata of a vocabulary: a token for each byte, then SPECIAL, then `pieces`."""
    tokens = [*(spell([byte]) for byte in range(256)), *SPECIAL, *map(spell, pieces)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": END_OF_TEXT,
        "tokenizer.chat_template": CHATML,
    }


def write(path, metadata, tensors, **options):
    """Writes a GGUF file. A tensor is a float array or (bytes, type); a None value is left out."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=Type[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_llama(
    path, *, types=("F32",), n_vocab=261, n_embd=72, n_ff=100, n_layer=2, n_head=6, n_kv_head=2,
    head_size=20, metadata=None, tensors=None,
):  # fmt: skip
    """The default sizes are awkward on purpose. Matrices take the `types` in turn."""
    kinds = itertools.cycle(types)
    weights = {}

    def add(name, rows, cols, size=None):
        kind = next(kinds)
        weights[f"{name}.weight"] = (
            weight_bytes(name, kind, rows, cols, size or 1 / np.sqrt(cols)),
            kind,
        )

    add("token_embd", n_vocab, n_embd, 1)
    for layer in range(n_layer):
        for name in ("attn_norm", "ffn_norm"):
            weights[f"blk.{layer}.{name}.weight"] = 1 + floats(f"{layer} {name}", n_embd) / 8
        add(f"blk.{layer}.attn_q", n_head * head_size, n_embd)
        add(f"blk.{layer}.attn_k", n_kv_head * head_size, n_embd)
        add(f"blk.{layer}.attn_v", n_kv_head * head_size, n_embd)
        add(f"blk.{layer}.attn_output", n_embd, n_head * head_size)
        add(f"blk.{layer}.ffn_gate", n_ff, n_embd)
        add(f"blk.{layer}.ffn_up", n_ff, n_embd)
        add(f"blk.{layer}.ffn_down", n_embd, n_ff)
    weights["output_norm.weight"] = 1 + floats("output_norm", n_embd) / 8
    add("output", n_vocab, n_embd)
    settings = {
        "llama.block_count": n_layer,
        "llama.context_length": 1024,
        "llama.embedding_length": n_embd,
        "llama.feed_forward_length": n_ff,
        "llama.attention.head_count": n_head,
        "llama.attention.head_count_kv": n_kv_head,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return write(path, settings | vocabulary() | (metadata or {}), weights | (tensors or {}))


def write_scripted(path, pieces, end=END_OF_TEXT, metadata=None):
    """A model that, after any prompt, says the byte strings `pieces`, a token each, and ends."""
    first = 256 + len(SPECIAL)
    n_vocab = first + len(pieces)
    following = [first] * first + [*range(first + 1, n_vocab), end]
    tensors = {
        "token_embd.weight": np.eye(n_vocab, dtype=np.float32),
        "output.weight": np.eye(n_vocab, dtype=np.float32)[following].T.copy(),
        "blk.0.attn_output.weight": np.zeros((n_vocab, 120), np.float32),
        "blk.0.ffn_down.weight": np.zeros((n_vocab, 100), np.float32),
    }
    metadata = vocabulary(pieces) | (metadata or {})
    return write_llama(
        path, n_vocab=n_vocab, n_embd=n_vocab, n_layer=1, metadata=metadata, tensors=tensors
    )


def lora_factors(shapes, rank=3, label=""):
    """Returns the LoRA matrices (A, B) for weights of these shapes, by name."""
    return {
        name: (
            floats(f"{label}{name} a", rank, cols) / 8,
            floats(f"{label}{name} b", rows, rank) / 8,
        )
        for name, (rows, cols) in shapes.items()
    }


def write_lora(path, factors, alpha=6.0, metadata=None):
    settings = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    tensors = {
        f"{name}.lora_{half}": matrix
        for name, pair in factors.items()
        for half, matrix in zip("ab", pair, strict=True)
    }
    return write(path, settings | (metadata or {}), tensors)


def write_t5(path):
    """One encoder layer and two decoder layers, over the byte vocabulary."""
    width, inner, n_ff = 24, 2 * 10, 28
    tensors = {"token_embd.weight": floats("t5 embeddings", 261, width)}
    for stack, n_layer, parts in (("enc", 1, ["attn"]), ("dec", 2, ["attn", "cross_attn"])):
        shapes = {f"{part}_{x}": (inner, width) for part in parts for x in "qkv"}
        shapes |= {f"{part}_o": (width, inner) for part in parts}
        shapes |= {f"{part}_norm": (width,) for part in (*parts, "ffn")}
        shapes |= {"ffn_up": (n_ff, width), "ffn_down": (width, n_ff)}
        named = {f"blk.{i}.{name}": shape for i in range(n_layer) for name, shape in shapes.items()}
        for name, shape in (named | {"blk.0.attn_rel_b": (8, 2), "output_norm": (width,)}).items():
            tensors[f"{stack}.{name}.weight"] = floats(f"{stack} {name}", *shape) / 2
    settings = {
        "block_count": 1,
        "decoder_block_count": 2,
        "context_length": 512,
        "embedding_length": width,
        "feed_forward_length": n_ff,
        "attention.head_count": 2,
        "attention.key_length": 10,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.relative_buckets_count": 8,
        "decoder_start_token_id": BOS,
    }
    metadata = {"general.architecture": "t5"} | {f"t5.{k}": v for k, v in settings.items()}
    return write(path, metadata | vocabulary(), tensors)


def write_bert(path, n_positions=64):
    width, n_ff = 24, 28
    shapes = {
        **dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_output_norm", "layer_output_norm"), (width,)),
        "ffn_up": (n_ff, width),
        "ffn_down": (width, n_ff),
    }
    shapes = {f"blk.0.{name}": shape for name, shape in shapes.items()} | {
        "token_embd_norm": (width,)
    }
    tensors = {
        f"{name}.bias": floats(f"{name} bias", shape[0]) / 4 for name, shape in shapes.items()
    }
    shapes |= {
        "token_embd": (261, width),
        "token_types": (2, width),
        "position_embd": (n_positions, width),
    }
    tensors |= {f"{name}.weight": floats(name, *shape) / 2 for name, shape in shapes.items()}
    settings = {
        "general.architecture": "bert",
        "bert.block_count": 1,
        "bert.context_length": n_positions,
        "bert.embedding_length": width,
        "bert.feed_forward_length": n_ff,
        "bert.attention.head_count": 2,
        "bert.attention.layer_norm_epsilon": 1e-6,
    }
    return write(path, settings | vocabulary(), tensors)
