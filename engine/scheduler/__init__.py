"""The host side of the engine, in NumPy: what runs in each step, and in which KV slots."""
