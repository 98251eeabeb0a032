"""The prompts of `speculation.py`: two or three for each kind of task."""

_CODE = """def load_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            if name not in scores:
                scores[name] = []
            scores[name].append(float(value))
    return scores


def best_students(scores, count):
    means = {name: sum(values) / len(values) for name, values in scores.items()}
    ranked = sorted(means, key=means.get, reverse=True)
    return ranked[:count]
"""
_MISSPELT = (
    "The samples were colected from three lakes in the spring, and stored at four degrees untill "
    "they reached the laboratory. Each sample was filterd twice before we measured its nitrogen "
    "and phosphorus. The northern lake had the lowest levels of both, wich agrees with the earlier "
    "survey. In the southern lake the phosphorus had nearly doubled, probably becuase of the new "
    "farms along its shore. We recomend that it be sampled every month from now on."
)
_SETTINGS = """server:
  host: localhost
  port: 8080
  workers: 4
  timeout_seconds: 30
database:
  host: localhost
  port: 5432
  name: inventory
  pool_size: 10
logging:
  level: debug
  file: inventory.log
  rotate_daily: true
"""
_ORDERS = (
    "On Monday the bakery ordered 12 bags of flour at 18 euros each and 5 boxes of butter at 42 "
    "euros each. On Wednesday the school ordered 30 cartons of milk at 2 euros each. On Friday the "
    "hotel ordered 8 crates of oranges at 25 euros each and 3 sacks of coffee at 96 euros each."
)
_NOTICE = (
    "The library will close for repairs from 3 March to 17 March. Books that are due in that time "
    "may be returned until 24 March without a fine. The reading room in the town hall will be open "
    "on weekdays from nine to five. The children's story hour moves to the primary school. "
    "Requests for books from other libraries can still be made by telephone."
)

PROMPTS = {
    "editing": [
        f"Rename the variable scores to results in this code. Give the whole code.\n\n{_CODE}",
        f"Correct the spelling in this text, and change nothing else.\n\n{_MISSPELT}",
        f"Change the logging level to info in this file. Give the whole file.\n\n{_SETTINGS}",
    ],
    "extraction": [
        f"List each order as JSON, with day, customer, item, quantity and price.\n\n{_ORDERS}",
        f"What changes while the library is closed? Give a list.\n\n{_NOTICE}",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a Python class for a bank account, with deposit, withdraw and balance.",
    ],
    "explanation": [
        "Explain why the sky is blue.",
        "How does a vaccine teach the immune system?",
    ],
    "stories": [
        "Write a story about a lighthouse keeper who finds a map.",
        "Tell a long bedtime story about a fox who cannot sleep.",
    ],
}
