"""Speculative decoding: guessing tokens, and deciding how many guesses to verify."""
