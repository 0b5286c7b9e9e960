"""Offline batch jobs for language models."""
