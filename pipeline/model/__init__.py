"""All of a model but its weights: its config, tokenizer and chat template."""
