"""Runs a family through transformers' own model code, with the engine's attention plugged in."""
