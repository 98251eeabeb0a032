"""Find passages by meaning: embeddings pick a few, and a reranker orders those."""

import numpy as np

import llamacy

PASSAGES = [
    "Honey keeps for centuries because it holds too little water for bacteria.",
    "Bees tell each other where flowers are by dancing.",
    "The tides follow the pull of the moon.",
    "Salt lowers the temperature at which water freezes.",
    "Bread goes stale as its starch crystallises.",
]
QUERY = "What can be stored for a very long time?"

with llamacy.Model("sentence-transformers/all-MiniLM-L6-v2") as encoder:
    cosines = llamacy.embed(encoder, PASSAGES) @ llamacy.embed(encoder, QUERY)
nearest = [PASSAGES[index] for index in np.argsort(-cosines)[:3]]

with llamacy.Model("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    scores = llamacy.rerank(reranker, QUERY, nearest)
for index in np.argsort(-scores):
    print(f"{scores[index]:6.2f}  {nearest[index]}")
