"""Find an induction head: one that continues a repeated text from its first copy."""

import numpy as np
from matplotlib.figure import Figure

import llamacy

N, N_HEADS = 24, 8
tokens = np.tile(np.random.RandomState(0).randint(1000, 20000, N), 2)  # random tokens, twice


def ablate(heads):
    """Takes head h out of copy h of the text. `heads` is [n_copies * n_tokens, n_heads, size]."""
    copies = heads.reshape(N_HEADS, 2 * N, N_HEADS, -1)
    copies[range(N_HEADS), :, range(N_HEADS)] = 0
    return heads


def losses(model, layer):
    """Returns the mean loss on the repeat, without each of a layer's heads in turn."""
    wanted = np.tile((np.arange(2 * N) >= N) & (np.arange(2 * N) < 2 * N - 1), N_HEADS)
    batch = llamacy.Batch.from_sequences([tokens] * N_HEADS, output=wanted)
    output = llamacy.Context(model).decode(batch, patch={f"layer.{layer}.attn.heads": ablate})
    logits = output.logits.reshape(N_HEADS, N - 1, -1)
    return (np.logaddexp.reduce(logits, -1) - logits[:, range(N - 1), tokens[N + 1 :]]).mean(1)


with llamacy.Model("EleutherAI/pythia-70m") as model:
    usual = -llamacy.token_logprobs(model, tokens).logprobs[N + 1 :].mean()
    harm = np.array([losses(model, layer) for layer in range(model.n_layer)]) - usual
    patterns = np.stack(list(llamacy.capture(model, tokens, "*.pattern").values()))

# An induction head attends from a repeated token to the one that followed it the first time.
looks_back = patterns[:, range(N, 2 * N), :, range(1, N + 1)].mean(0)  # [n_layer, n_heads]
layer, head = np.unravel_index(np.where(looks_back > 0.4, harm, 0).argmax(), harm.shape)
print(f"Layer {layer}, head {head} gives {looks_back[layer, head]:.0%} of its attention to that.")
print(f"Without it, the loss on the repeat is {usual + harm[layer, head]:.2f}, not {usual:.2f}.")

figure = Figure((8, 3.5), layout="constrained")
left, right = figure.subplots(1, 2)
figure.colorbar(left.imshow(harm), label="Loss added by ablation")
left.set(xlabel="Head", ylabel="Layer")
right.imshow(patterns[layer, :, head])
right.set(xlabel="Key", ylabel="Query", title=f"Layer {layer}, head {head}")
figure.savefig("induction_head.png")
