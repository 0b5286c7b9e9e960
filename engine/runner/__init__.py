"""The device side of the engine: row state, KV memory, CUDA graphs and sampling."""
