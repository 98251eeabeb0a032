"""Fine-tuning, by differentiating the same forward pass that decoding runs."""
