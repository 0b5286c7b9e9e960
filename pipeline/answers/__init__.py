"""What the engine returns, as answers: text, thoughts, tool calls, labels, typed JSON and log-probabilities."""
