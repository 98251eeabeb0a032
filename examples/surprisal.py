"""Plot how surprised a model is by each token of a garden-path sentence."""

import math

from matplotlib.figure import Figure

import llamacy

SENTENCE = "The horse raced past the barn fell."

with llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    ids = model.tokenizer.encode(SENTENCE).tolist()
    # Each prefix of the sentence is a prompt, with its next token as the one continuation.
    prefixes = [ids[:at] for at in range(1, len(ids))]
    bits = -llamacy.score(model, prefixes, [[[token]] for token in ids[1:]])[:, 0] / math.log(2)
    words = [model.tokenizer.decode([token]) for token in ids[1:]]

for word, surprisal in zip(words, bits, strict=True):
    print(f"{word!r:10} {surprisal:5.1f} bits")

figure = Figure((6, 3), layout="constrained")
axes = figure.subplots()
axes.bar(range(len(words)), bits, tick_label=words)
axes.set_ylabel("Surprisal, in bits")
figure.savefig("surprisal.png")
