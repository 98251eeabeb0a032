"""Run beam search, with a sequence for each beam. A child shares its parent's KV cache."""

import numpy as np

import llamacy

WIDTH, STEPS = 4, 12

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
ctx = llamacy.Context(model)
logits = ctx.decode(model.tokenizer.encode("The best way to learn a language is")).logits
beams, scores = [0], np.zeros(1)

for step in range(STEPS):
    # The log-probability of each beam with each next token is [n_beams, n_vocab].
    # A sum over the whole vocabulary needs float64.
    logits = logits.astype(np.float64)
    totals = scores[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    best = np.argsort(-totals, axis=None)[:WIDTH]
    parents, tokens = np.unravel_index(best, totals.shape)
    # Children get new ids, so that no parent is overwritten before it has been copied.
    children = [1 + step * WIDTH + i for i in range(WIDTH)]
    for parent, child in zip(parents, children, strict=True):
        ctx.memory.copy(beams[parent], child)
    for beam in beams:
        ctx.memory.remove(beam)
    beams, scores = children, totals[parents, tokens]
    logits = ctx.decode(llamacy.Batch(tokens, seq_id=beams)).logits

for beam, score in zip(beams, scores, strict=True):
    print(f"{score:7.2f}  {model.tokenizer.decode(ctx.memory.tokens(beam))!r}")
print(f"{ctx.memory.n_used} tokens are cached for all {WIDTH} beams")
