"""A library's kernel that is faster on long prompts than ours, but takes long to import and to compile."""

import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]


class BackgroundKernel:
    def __init__(self, load: Callable[[], Kernel], device: torch.device, worth: float, usable: bool) -> None:
        """`load` imports the kernel and runs it once. It begins when `notice` has counted `worth` tokens."""
        self.kernel: Kernel | None = None
        self._untried, self._tokens_left = usable and device.type == "cuda", worth
        # A daemon, so that a job which ends first does not wait for the compiler.
        self._loader = threading.Thread(target=self._load, args=(load, device), daemon=True)

    def notice(self, tokens: int) -> None:
        """Count tokens that the kernel would have sped up. Loading stalls the steps, so a job must win that back."""
        self._tokens_left -= tokens
        if self._tokens_left < 0:
            self.prepare()

    def prepare(self, wait: bool = False) -> None:
        if self._untried:
            self._untried = False
            self._loader.start()
        if wait and self._loader.is_alive():
            self._loader.join()

    def _load(self, load: Callable[[], Kernel], device: torch.device) -> None:
        # The import holds the interpreter lock for seconds, and each step needs that lock back hundreds of times.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(2e-5)
        try:
            with torch.cuda.device(device):
                self.kernel = load()
        except Exception as error:  # not installed, no nvcc, a failed compile: whichever it is, our kernel goes on
            logging.getLogger(__name__).info("Long prompts run on the built-in kernel: %s", error)
        finally:
            sys.setswitchinterval(interval)
