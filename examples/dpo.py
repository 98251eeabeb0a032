"""Teach a model to prefer short answers, by direct preference optimisation (DPO) of an adapter."""

import numpy as np
from matplotlib.figure import Figure

import llamacy

BETA = 0.1
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi"}
pairs = [  # the chosen item, and then the rejected one
    [
        {"prompt": f"Q: The capital of {land}?\nA:", "completion": answer}
        for answer in (f" {city}.", f" The capital of {land} is {city}.")
    ]
    for land, city in CAPITALS.items()
]

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
lora = llamacy.LoRA.new(model, targets=["q_proj", "v_proj"])
trainer = llamacy.Trainer(model, lora=lora, optimizer=llamacy.AdamW(5e-4))
# A new adapter changes nothing, so these are the reference model's.
reference = [[own.sum() for own in trainer.logprobs(pair)] for pair in pairs]

losses = []
for step in range(20):
    pair, (chosen_before, rejected_before) = pairs[step % 4], reference[step % 4]
    chosen, rejected = trainer.logprobs(pair)
    margin = BETA * (chosen.sum() - chosen_before - rejected.sum() + rejected_before)
    losses.append(np.logaddexp(0, -margin))  # -log(sigmoid(margin))
    # The slope of that loss weights each item's own loss, which a step divides by the labels.
    weight = BETA / (1 + np.exp(margin)) * (len(chosen) + len(rejected))
    trainer.step(pair, weights=[weight, -weight])

print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
print(llamacy.generate(model, "Q: The capital of Italy?\nA:", lora=lora, stop="\n").text)
lora.save_peft("short-answers")

figure = Figure((6, 3), layout="constrained")
figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "DPO loss"}).plot(losses)
figure.savefig("dpo.png")
