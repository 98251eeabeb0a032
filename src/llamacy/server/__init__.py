"""OpenAI's HTTP API, as a thin layer over an Engine."""
