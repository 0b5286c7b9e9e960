"""The Python API: `batchgen.run` and `batchgen.Engine`."""
