"""Measurements of a loaded engine, for `batchgen bench`."""
