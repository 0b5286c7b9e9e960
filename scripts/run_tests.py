"""Runs the tests, after setting up `.venv` if need be. Arguments go to pytest."""

import os
import sys

from environment import PYTHON, ROOT, set_up

set_up(development=True)
os.chdir(ROOT)
os.execv(PYTHON, [str(PYTHON), "-m", "pytest", *sys.argv[1:]])
