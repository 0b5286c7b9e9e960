"""The decoder, its shape and its weights."""
