"""Fine-tuning, on the graphs that decoding runs."""
