"""Text in, results out."""
