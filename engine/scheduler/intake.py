"""Requests on their way into the radix tree."""

from collections import deque
from collections.abc import Iterator

from batchgen.engine.request import Requests
from batchgen.engine.scheduler.outbox import Outbox
from batchgen.engine.scheduler.radix import RadixTree
from batchgen.engine.scheduler.rows import Sample
from batchgen.engine.step import Limits

REQUESTS_PER_STEP = 1024  # about 10 ms, so that the device has work while a large batch enters the tree


class Intake:
    def __init__(self, tree: RadixTree, limits: Limits, outbox: Outbox) -> None:
        self._tree = tree
        self._limits = limits
        self._outbox = outbox
        self._pending: deque[tuple[Requests, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, requests: Requests) -> None:
        self._pending.extend((requests, index) for index in range(len(requests)))

    def take(self) -> Iterator[list[Sample]]:
        """The samples of each of the next requests. The caller queues them before it asks for more."""
        for _ in range(min(REQUESTS_PER_STEP, len(self._pending))):
            requests, index = self._pending.popleft()
            prompt = requests.tokens[requests.offsets[index] : requests.offsets[index + 1]]
            request_id, numbers, sampling = int(requests.ids[index]), requests.samples[index], requests.sampling[index]
            if error := self._refusal(len(prompt)):
                for number in numbers:
                    self._outbox.fail(request_id, number, error)
            elif len(numbers):
                leaf, new_tokens = self._tree.insert(prompt, self._tree.root)
                seed = int(requests.seeds[index])
                max_length = min(len(prompt) + sampling.max_tokens, self._limits.max_context, self._max_held)
                samples = [Sample(request_id, int(n), seed, sampling, leaf, len(prompt), max_length) for n in numbers]
                samples[0].new_tokens = new_tokens
                yield samples

    def out_of_memory(self, sample: Sample) -> str | None:
        """For a sample that reached its `max_length`: the error, if it was KV memory that set the limit."""
        if sample.max_length >= min(sample.prompt_length + sample.sampling.max_tokens, self._limits.max_context):
            return None
        return (
            f"the prompt's {sample.prompt_length} tokens and the output so far fill the KV memory of "
            f"{self._limits.num_slots} tokens; lower max_tokens, raise --kv-tokens or use a larger GPU"
        )

    @property
    def _max_held(self) -> int:
        return self._limits.num_slots - 1  # a repeated last token takes a second slot

    def _refusal(self, prompt_length: int) -> str | None:
        if prompt_length >= self._limits.max_context:
            return (
                f"the prompt has {prompt_length} tokens, which leaves no room in the context of "
                f"{self._limits.max_context}; shorten it"
            )
        if prompt_length >= self._max_held:
            return (
                f"the prompt has {prompt_length} tokens, which leaves no room in the KV memory of "
                f"{self._limits.num_slots} tokens; shorten it, raise --kv-tokens or use a larger GPU"
            )
        return None
