"""Steer a model with a control vector: the difference of glad and sad texts' activations."""

import numpy as np

import llamacy

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
ctx = llamacy.Context(model)


def mean_activations(words):
    """Returns each layer's mean output at the texts' last tokens, [n_layer, n_embd]."""
    ctx.memory.clear()
    texts = [model.tokenizer.encode(f"Today I feel so {word}") for word in words]
    out = ctx.decode(llamacy.Batch.from_sequences(texts), capture=["layer.*.out"])
    return np.stack([rows[out.indices].mean(axis=0) for rows in out.activations.values()])


glad = mean_activations(["happy", "delighted", "cheerful", "grateful", "excited"])
sad = mean_activations(["sad", "miserable", "lonely", "hopeless", "depressed"])

for strength in (-0.1, 0, 0.1):
    ctx.set_control_vector(glad - sad, strength=strength, layers=range(12, 20))
    reply = llamacy.generate(ctx, "When I woke up this morning, I felt", max_tokens=16)
    print(f"{strength:+.1f} {reply.text!r}")
