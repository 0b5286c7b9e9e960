"""The output folder, which is also the checkpoint. A run starts at `folder.open_output`."""
