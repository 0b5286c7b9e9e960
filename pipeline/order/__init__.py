"""The order in which rows reach the engine."""
