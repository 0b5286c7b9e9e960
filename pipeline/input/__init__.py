"""Input files: `files.find_inputs` lists them, and `reading.read_blocks` gives their records."""
