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
    shares = llamacy.choose(model, prompts, [f" {topic}" for topic in TOPICS])  # [n_rows, n_topics]

table["topic"] = np.array(TOPICS)[shares.argmax(1)]
table["share"] = shares.max(1).round(2)
print(table.to_string())
