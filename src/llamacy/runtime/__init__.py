"""The inside of a context: the executor, batches, memory, saved state, threads and adapters."""
