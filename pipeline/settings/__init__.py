"""What a row asks for: sampling settings and constraints, from options, cells or an OpenAI Batch line."""
