"""Makes one process a rank of a process group that is not there. Its work and memory are real; its values are not."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from dist_pref.backends.read_back import LoadedWeights
from dist_pref.parallel import world
from dist_pref.parallel.sequence import SequenceGroup


@contextmanager
def simulated_ranks(size: int) -> Iterator[Counter[str]]:
    """Yields the bytes that the rank would send, by collective, were they rings or direct sends."""
    sent: Counter[str] = Counter()
    last = size - 1

    def pass_for_nccl(*_: Any) -> str:
        return "nccl"

    # The fake group leaves what it should receive unwritten, and a step whose gradient is not finite is skipped.
    def all_to_all(arrived: Tensor, rows: Tensor, _: Any, counts: list[int] | None, group: Any) -> None:
        kept = counts[last] / max(len(rows), 1) if counts else 1 / size
        sent["all-to-all"] += round(rows.nbytes * (1 - kept))
        common = min(len(arrived), len(rows))
        arrived.zero_()[:common] = rows[:common]

    def reduce_scatter(output: Tensor, input: Tensor, *_: Any, **__: Any) -> None:
        sent["reduce-scatter"] += output.nbytes * last
        output.copy_(input[: len(output)])

    def all_gather(output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        sent["all-gather"] += input_tensor.nbytes * last
        output_tensor.view(size, -1)[1:] = input_tensor

    fakes = {
        "get_backend": pass_for_nccl,
        "all_to_all_single": all_to_all,
        "reduce_scatter_tensor": reduce_scatter,
        "all_gather_into_tensor": all_gather,
        # Their names in later releases of torch.
        "reduce_scatter_single": reduce_scatter,
        "all_gather_single": all_gather,
    }
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    # Rank 0 loads the model, but in a sequence group the last slice is the fullest: it holds the answers.
    with (
        patch.multiple(dist, create=True, **fakes),
        patch.object(world, "SequenceGroup", lambda _, size, group: SequenceGroup(last, size, group)),
        patch.object(world, "_connect"),  # there is no NCCL whose buffers it could allocate
        patch.object(world.World, "sum", lambda _, tensor: tensor),
        patch.object(world.World, "largest", lambda _, values: list(values)),  # hosts meet without waiting for a GPU
        patch.object(LoadedWeights, "check_held_by"),  # the other ranks' shards are made up
        # gloo cannot meet through the fake store.
        patch.multiple(world.World, on_hosts=lambda _: nullcontext(), host_group=None),
    ):
        yield sent
