"""Reward a model for the letter e, by group relative policy optimisation (GRPO) of an adapter."""

import numpy as np
from matplotlib.figure import Figure

import llamacy

PROMPT, GROUP = "My favourite thing is", 12


def reward(text):
    return text.count("e") / max(len(text), 1)


model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
lora = llamacy.LoRA.new(model)
trainer = llamacy.Trainer(model, lora=lora, optimizer=llamacy.AdamW(2e-3, max_grad_norm=1))
prompt = model.tokenizer.encode(PROMPT).tolist()

history = []
for step in range(10):
    sampling = llamacy.Sampling(temperature=1, seed=step)
    replies = llamacy.generate(model, prompt, n=GROUP, max_tokens=6, sampling=sampling, lora=lora)
    replies = [reply for reply in replies if len(reply.tokens)]
    rewards = np.array([reward(reply.text) for reply in replies])
    history.append(rewards.mean())
    # Each reply is learnt, or unlearnt, by how it compares with the rest of its group. With one
    # step for each group, the policy is the one that sampled, so there is no ratio to clip.
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    items = [([*prompt, *r.tokens], [-100] * len(prompt) + [*r.tokens]) for r in replies]
    trainer.step(items, weights=advantages)

print(f"The mean reward went from {history[0]:.2f} to {history[-1]:.2f}: {replies[0].text!r}")

figure = Figure((6, 3), layout="constrained")
figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Mean reward"}).plot(history)
figure.savefig("grpo.png")
