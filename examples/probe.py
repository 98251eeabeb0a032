"""Find the layers from which a linear probe can read whether a verb agrees with its subject."""

from itertools import product

from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import llamacy

NOUNS = ["key", "dog", "book", "teacher", "river", "letter", "doctor", "window", "bird", "road"]
PLACES = ["near the house", "behind the walls", "by the gates"]

cases = list(product(NOUNS, ["", "s"], PLACES, ["is", "are"]))
texts = [f"The {noun}{ending} {place} {verb}" for noun, ending, place, verb in cases]
agrees = [(ending == "s") == (verb == "are") for _, ending, _, verb in cases]

with llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    states = llamacy.capture(model, texts, "layer.*.out", pool="last")  # each [n_texts, n_embd]

# The texts are in order of their nouns, so each fold is tested on nouns that it has not seen.
probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
accuracy = [cross_val_score(probe, rows, agrees, cv=5).mean() for rows in states.values()]
print(f"accuracy after the first layer: {accuracy[0]:.2f}; at best: {max(accuracy):.2f}")

figure = Figure((6, 3), layout="constrained")
figure.subplots(subplot_kw={"xlabel": "Layer", "ylabel": "Accuracy"}).plot(accuracy, marker="o")
figure.savefig("probe.png")
