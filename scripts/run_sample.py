"""Runs batchgen on `sample_data/`, after setting up `.venv` if need be. Arguments go to `batchgen run`."""

import os
import sys

from environment import PYTHON, ROOT, set_up

set_up(development=False)
os.chdir(ROOT)
os.execv(PYTHON, [str(PYTHON), "-m", "batchgen", "run", "sample_data", *sys.argv[1:]])
