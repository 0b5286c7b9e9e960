"""Fitting an EAGLE-3 head to a model's own outputs."""
