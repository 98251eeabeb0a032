"""Chat without running out of context, by dropping the oldest tokens and shifting the rest down.

Each line of standard input is a turn.
"""

import sys

import llamacy

model = llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
tokenizer, ctx = model.tokenizer, llamacy.Context(model, n_ctx=160)

system = [{"role": "system", "content": "You answer in one sentence."}]
system_tokens = tokenizer.encode_chat(system, add_generation_prompt=False)
end_of_turn = tokenizer.encode("<|im_end|>\n", parse_special=True)
ctx.decode(system_tokens)


def feed(tokens):
    """Decodes the tokens, and returns the next token's logits, [n_vocab].

    If they do not fit, it first drops the older half of what follows the system prompt.
    """
    n_kept, n_used = len(system_tokens), ctx.memory.n_used
    if n_used + len(tokens) > ctx.n_ctx:
        n_dropped = max((n_used - n_kept) // 2, n_used + len(tokens) - ctx.n_ctx)
        ctx.memory.remove(0, n_kept, n_kept + n_dropped)
        ctx.memory.shift(0, n_kept + n_dropped, None, -n_dropped)
    return ctx.decode(tokens).logits[0]


for line in sys.stdin:
    turn = tokenizer.encode_chat([*system, {"role": "user", "content": line.strip()}])
    logits, reply = feed(turn[len(system_tokens) :]), []
    while (token := int(logits.argmax())) not in tokenizer.eos_ids and len(reply) < 40:
        reply.append(token)
        logits = feed([token])
    feed(end_of_turn)
    print(tokenizer.decode(reply), flush=True)
