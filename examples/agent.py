"""An agent: the model calls Python functions until it can answer."""

from typing import Literal

import llamacy

STOCK = {"apples": 7, "pears": 42}


def get_stock(fruit: Literal["apples", "pears"]) -> int:
    """Gives the number of a fruit that the shop has."""
    # A call is held to the type hints, so no other fruit can come.
    return STOCK[fruit]


TOOLS = {"get_stock": get_stock}
messages = [{"role": "user", "content": "How many pears does the shop have?"}]

# An engine keeps the cache between turns, so each decodes only what is new.
model = llamacy.Model("ibm-granite/granite-4.0-350m", quantize="q8_0")
with model, llamacy.Engine(model) as engine:
    for _ in range(5):
        reply = llamacy.chat(engine, messages, tools=list(TOOLS.values()))
        messages.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = TOOLS[call.name](**call.arguments)
            print(f"{call.name}({call.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
print(reply.content)
