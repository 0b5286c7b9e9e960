"""Rows whose tokens are dictated in part by a grammar, or wholly by the caller."""
