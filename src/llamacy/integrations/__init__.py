"""llamacy inside other libraries. Each module here needs the extra of its own name."""
