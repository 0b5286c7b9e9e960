"""Attention over KV slots, as a list of work items."""
