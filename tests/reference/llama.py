"""A GGUF llama model in plain NumPy."""

import gguf
import numpy as np


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def silu(x):
    return x * (0.5 + 0.5 * np.tanh(x / 2))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_divergence(expected, actual):
    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def round_activations(x):
    """Rounds to 8 bits in blocks of 32, as the engine does before a quantised product."""
    blocks = x.astype(np.float32).reshape(len(x), -1, 32)
    largest = np.abs(blocks).max(-1, keepdims=True)
    codes = np.rint(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (codes.astype(np.float64) * largest / 127).reshape(x.shape)


class Llama:
    def __init__(self, path, dtype=np.float64, byte_cache=False):
        reader = gguf.GGUFReader(path)
        self.dtype, self.byte_cache = dtype, byte_cache
        self.settings = {
            key.removeprefix("llama."): field.contents()
            for key, field in reader.fields.items()
            if key.startswith("llama.")
        }
        self.weights = {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype(dtype)
            for tensor in reader.tensors
        }
        self.head_size = self.settings["attention.key_length"]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        eps = self.settings["attention.layer_norm_rms_epsilon"]
        return rms_norm(x, self.weights[f"{name}.weight"], eps)

    def rotate(self, heads, positions):
        width = self.settings.get("rope.dimension_count", self.head_size)
        frequencies = self.settings.get("rope.freq_base", 1e4) ** (-np.arange(0, width, 2) / width)
        turns = np.exp(1j * positions[:, None] * frequencies)
        pairs = (heads[..., 0:width:2] + 1j * heads[..., 1:width:2]) * turns
        rotated = heads.copy()
        rotated[..., 0:width:2], rotated[..., 1:width:2] = pairs.real, pairs.imag
        return rotated

    def attention(self, layer, x, positions, visible, moved):
        q, k, v = (
            self.linear(f"blk.{layer}.attn_{part}", x)
            .reshape(len(x), -1, self.head_size)
            .swapaxes(0, 1)
            for part in "qkv"
        )
        k, v = (np.repeat(each, len(q) // len(each), 0) for each in (k, v))
        q, keys = self.rotate(q, positions), self.stored(self.rotate(k, positions))
        scores, v = q @ keys.swapaxes(1, 2), self.stored(v)
        if moved is not None:
            later = self.rotate(k, np.concatenate([moved, positions[len(moved) :]]))
            scores[:, len(moved) :] = q[:, len(moved) :] @ later.swapaxes(1, 2)
        scores /= self.dtype(np.sqrt(self.head_size))
        scores = np.where(visible, scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)

    def stored(self, heads):
        if not self.byte_cache:
            return heads
        padded = np.pad(heads, ((0, 0), (0, 0), (0, -self.head_size % 32)))
        return round_activations(padded)[..., : self.head_size]

    def logits(self, tokens, positions=None, hidden=None, moved=None, causal=True):
        """`hidden[i, j]` keeps token i from seeing token j. The first tokens take the positions
        `moved` before the others arrive."""
        positions = np.arange(len(tokens)) if positions is None else np.asarray(positions)
        window = self.settings.get("attention.sliding_window", np.inf)
        visible = np.abs(positions[:, None] - positions) < window
        visible &= np.tri(len(tokens), dtype=bool) | (not causal)
        visible &= True if hidden is None else ~hidden
        x = self.weights["token_embd.weight"][tokens]
        for layer in range(self.settings["block_count"]):
            heads = self.attention(
                layer, self.norm(f"blk.{layer}.attn_norm", x), positions, visible, moved
            )
            x = x + self.linear(f"blk.{layer}.attn_output", heads)
            normed = self.norm(f"blk.{layer}.ffn_norm", x)
            gate, up = (self.linear(f"blk.{layer}.ffn_{part}", normed) for part in ("gate", "up"))
            x = x + self.linear(f"blk.{layer}.ffn_down", silu(gate) * up)
        head = "output" if "output.weight" in self.weights else "token_embd"
        return self.linear(head, self.norm("output_norm", x))
