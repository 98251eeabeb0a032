"""What architectures are made of: the tracer, shared blocks, RoPE and conversion."""
