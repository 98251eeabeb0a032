"""Plot how surprised a model is by each word of a garden-path sentence."""

import math

from matplotlib.figure import Figure

import llamacy

SENTENCES = ["The horse raced past the barn fell.", "The horse that was raced past the barn fell."]

with llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    results = llamacy.token_logprobs(model, SENTENCES)

figure = Figure((7, 4), layout="constrained")
for axes, result in zip(figure.subplots(2, sharey=True), results, strict=True):
    words = result.words()[1:]  # Nothing predicts the first word.
    bits = [-word.logprob / math.log(2) for word in words]
    print(*(f"{word.text} {own:.1f}" for word, own in zip(words, bits, strict=True)), sep="  ")
    axes.bar(range(len(words)), bits, tick_label=[word.text for word in words])
figure.supylabel("Surprisal, in bits")
figure.savefig("surprisal.png")
