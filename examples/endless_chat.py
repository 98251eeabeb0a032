"""A chat that never runs out of context: the oldest turns are dropped, and the rest shifted down.

Each line of standard input is a turn.
"""

import sys

import llamacy

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
tokenizer, ctx = model.tokenizer, llamacy.Context(model, n_ctx=160)

system = [{"role": "system", "content": "You answer in one sentence."}]
opening = tokenizer.encode_chat(system, add_generation_prompt=False)
end_of_turn = tokenizer.encode("<|im_end|>\n", parse_special=True)
ctx.decode(opening)


def feed(tokens):
    """Decode, first dropping the older half of all but the opening if there is no room."""
    kept, used = len(opening), ctx.memory.n_used
    if used + len(tokens) > ctx.n_ctx:
        dropped = max((used - kept) // 2, used + len(tokens) - ctx.n_ctx)
        ctx.memory.remove(0, kept, kept + dropped)
        ctx.memory.shift(0, kept + dropped, None, -dropped)
    return ctx.decode(tokens).logits[0]


for line in sys.stdin:
    turn = tokenizer.encode_chat([*system, {"role": "user", "content": line.strip()}])
    logits, reply = feed(turn[len(opening) :]), []
    while (token := int(logits.argmax())) not in tokenizer.eos_ids and len(reply) < 40:
        reply.append(token)
        logits = feed([token])
    feed(end_of_turn)
    print(tokenizer.decode(reply), flush=True)
