"""The ranks that share a model under tensor parallelism. Each holds some of the heads, the MLP and the vocabulary."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """By default, one rank alone."""

    rank: int = 0
    size: int = 1
    meeting_place: str = ""  # a file that all ranks can reach
    # Rank 0 has the only scheduler. It has each of its runner's methods called on the other ranks too.
    mirror: Callable[..., None] = lambda name, *arguments: None

    def join(self, device: torch.device) -> None:
        if self.size > 1:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host
                os.environ.setdefault(variable, "lo")
            if device.type == "cpu":
                torch.set_num_threads(max(torch.get_num_threads() // self.size, 1))
            store = dist.FileStore(self.meeting_place, self.size)
            dist.init_process_group(
                "gloo" if device.type == "cpu" else "nccl", store=store, rank=self.rank, world_size=self.size
            )

    def begin_sum(self, stream: Tensor) -> None:
        """Each rank is about to add its share to the stream, which must count only once in the sum."""
        if self.rank:
            stream.zero_()

    def sum(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def side_by_side(self, tensor: Tensor) -> Tensor:
        """[rows, width] from each rank to [rows, ranks * width]."""
        pieces = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(pieces, tensor)
        return torch.cat(pieces, 1)

    def least(self, number: int, device: torch.device) -> int:
        if self.size == 1:
            return number
        return int(self.side_by_side(torch.tensor([[number]], device=device)).min())


ALONE = Group()
