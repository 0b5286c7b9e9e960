"""What a user starts: the command line, and the driver that joins the pipeline to the engine."""
