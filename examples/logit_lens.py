"""Plot the logit lens: what each layer would predict if it were the last. It needs matplotlib."""

import matplotlib.pyplot as plt
import numpy as np

import llamacy

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
tokens = model.tokenizer.encode("The Eiffel Tower is in the city of")
out = llamacy.Context(model).decode(tokens, capture=["layer.*.out"])

logits = model.unembed([rows[-1] for rows in out.activations.values()])  # [n_layer, n_vocab]
logits = logits.astype(np.float64)  # for the sum over the whole vocabulary
probs = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
top_tokens = np.argsort(-probs[-1])[:4]
print("The last layer predicts", [model.tokenizer.decode([token]) for token in top_tokens])

for token in top_tokens:
    plt.plot(probs[:, token], marker=".", label=repr(model.tokenizer.decode([token])))
plt.gca().set(xlabel="layer", ylabel="probability", title=model.tokenizer.decode(tokens) + " ...")
plt.legend()
plt.savefig("logit_lens.png")
print("Wrote logit_lens.png")
