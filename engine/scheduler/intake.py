"""Requests on their way into the radix tree."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from batchgen.engine.constraints.guide import Guide
from batchgen.engine.request import Counters, Requests, Sampling
from batchgen.engine.scheduler.outbox import Outbox
from batchgen.engine.scheduler.radix import RadixTree
from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.scheduler.runs import Run, to_run
from batchgen.engine.step import Limits

REQUESTS_PER_STEP = 1024  # about 10 ms, so that the device has work while a large batch enters the tree


class Intake:
    def __init__(self, tree: RadixTree, limits: Limits, outbox: Outbox, counters: Counters) -> None:
        self._tree = tree
        self._limits = limits
        self._outbox = outbox
        self._counters = counters
        self._pending: deque[tuple[int, int, Run, Sampling, Sequence[int]]] = deque()  # as `_samples` takes them

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, requests: Requests) -> None:
        tokens = to_run(requests.tokens)
        prompts = [tokens[start:end] for start, end in pairwise(requests.offsets.tolist())]
        names = requests.ids.tolist(), requests.seeds.tolist()
        self._pending.extend(zip(*names, prompts, requests.sampling, requests.samples, strict=True))

    def take(self) -> Iterator[list[Sample]]:
        """The samples of each of the next requests. The caller queues them before it asks for more."""
        for _ in range(min(REQUESTS_PER_STEP, len(self._pending))):
            request_id, seed, prompt, sampling, numbers = self._pending.popleft()
            if error := self._refusal(len(prompt), sampling):
                for number in numbers:
                    self._outbox.fail(request_id, number, error)
            elif len(numbers):
                yield self._samples(request_id, seed, prompt, sampling, numbers)

    def _samples(
        self, request_id: int, seed: int, prompt: Run, sampling: Sampling, numbers: Sequence[int]
    ) -> list[Sample]:
        forced: Sequence[Sequence[int]] = sampling.forced
        if sampling.pooling:
            # A token's final state exists only where a row draws. So the tokens to be pooled come as a forced output,
            # and one more draw, of any token, reaches the last of them.
            first = len(prompt) if sampling.pooling == "last" else 1
            prompt, forced = prompt[:first], [[*prompt[first:], 0]] * (max(numbers) + 1)
        leaf, new_tokens = self._tree.insert(prompt)
        max_length = min(len(prompt) + sampling.max_tokens, self._limits.max_context, self._limits.max_held)
        samples = [Sample(request_id, int(n), seed, sampling, leaf, len(prompt), max_length) for n in numbers]
        samples[0].new_tokens = new_tokens
        self._counters.prompt_tokens += len(prompt)
        for sample in samples if forced else ():
            sample.guide = Guide(list(forced[sample.number]))
            sample.max_length = len(prompt) + len(sample.guide.ahead)
            self._counters.prompt_tokens += len(sample.guide.ahead) - 1
        return samples

    def _refusal(self, prompt_length: int, sampling: Sampling) -> str | None:
        limits = self._limits
        if not limits.has_output_head and not sampling.pooling:
            return "the model's weights have no output head, so it can only embed; use a language model"
        length = prompt_length + (max(map(len, sampling.forced)) if sampling.forced else 1)
        if length <= min(limits.max_context + bool(sampling.pooling), limits.max_held):
            return None
        size = f"the prompt has {prompt_length} tokens"
        size += f" and its continuation {length - prompt_length}" if sampling.forced else ""
        if length > limits.max_context + bool(sampling.pooling):
            return f"{size}, too many for the context of {limits.max_context}; shorten it"
        advice = "shorten it, raise --kv-tokens or use a larger GPU"
        return f"{size}, too many for the KV memory of {limits.num_slots} tokens; {advice}"
