"""Label each row of a table by which answer the model finds likeliest."""

import numpy as np
import pandas as pd

import llamacy

TOPICS = ["sport", "cooking", "astronomy"]
EXAMPLES = (
    "Text: The striker scored twice.\nTopic: sport\n\n"
    "Text: A comet passes the sun.\nTopic: astronomy\n\n"
    "Text: Bake the bread for an hour.\nTopic: cooking\n\n"
)

table = pd.DataFrame(
    {
        "text": [
            "Simmer the onions in butter, then add the garlic.",
            "The telescope found a planet around a distant star.",
            "She won the tennis final in three sets.",
        ]
    }
)

with llamacy.Model("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0") as model:
    # The examples that every prompt starts with are decoded once.
    prompts = EXAMPLES + "Text: " + table.text + "\nTopic:"
    logprobs = llamacy.score(model, prompts, [f" {topic}" for topic in TOPICS])

# Each row has the topics' probabilities relative to the likeliest, [n_rows, n_topics].
relative = np.exp(logprobs - logprobs.max(1, keepdims=True))
table["topic"] = np.array(TOPICS)[logprobs.argmax(1)]
table["share"] = (1 / relative.sum(1)).round(2)
print(table.to_string())
