"""Stops a step in which the ranks gave ZeRO their gradients in different orders.

ZeRO fills its buckets as autograd produces gradients, and adds the ranks' buckets without looking at what they hold.
"""

from itertools import zip_longest
from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from dist_pref import private
from dist_pref.common.hashing import hash_json
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World

_END = "the end of a micro-batch"


class GradientOrder:
    def __init__(self, engine: Any) -> None:
        self._names: list[str] = []
        optimizer, names = engine.optimizer, {weight: name for name, weight in engine.module.named_parameters()}
        if isinstance(optimizer, BF16_Optimizer):  # this one reduces all gradients at once, in the parameters' order
            return
        private.before_zero_buckets_gradient(optimizer, lambda parameter: self._names.append(names[parameter]))

    def end_micro_batch(self) -> None:
        self._names.append(_END)

    def check(self, world: World) -> None:
        """Every rank must call it before the update. It exchanges only host data, so it does not wait for the GPU."""
        names, self._names = self._names, []
        own = int(hash_json(names)[:15], 16)
        if world.largest([own, -own]) == [own, -own]:  # on every rank or on none
            return
        digests = world.gather_objects(own)
        rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        orders = world.gather_objects(names)
        ours, theirs = next(pair for pair in zip_longest(orders[0], orders[rank]) if pair[0] != pair[1])
        raise UsageError(
            f"The ranks produced their gradients in different orders: {ours} on rank 0 met {theirs} on rank {rank}. "
            "ZeRO would add up gradients of different weights, so the step was not applied. "
            "Run the same code and hooks on every rank, or use backend: ddp."
        )
