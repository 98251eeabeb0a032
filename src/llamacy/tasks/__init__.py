"""Generation, scoring, embedding and perplexity, each over many inputs in one context."""
