"""Gives every rank the same pairs: a whole dataset, or those of each step in turn."""

import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np

from dist_pref.data.batch.plan import epoch_order, split, step_indices, steps_per_epoch
from dist_pref.data.dataset import PairDataset, windows
from dist_pref.data.example import Pair
from dist_pref.data.read.sources import Source
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.output.reporting import Progress, StreamPosition
from dist_pref.training.setup.inputs import BatchedData, Inputs
from dist_pref.training.setup.models import Models, check_settings_fit


class StepData(NamedTuple):
    pairs: PairDataset
    indices: np.ndarray
    epoch: float  # after the step
    position: StreamPosition | None = None


class CachedLoader:
    """Each node tokenises the data once, and each rank takes its part of a step by index."""

    def __init__(self, source: Callable[[], Source], inputs: Inputs, world: World) -> None:
        self._seed = inputs.config.shuffle_seed
        self._data = world.once_per_node(lambda: inputs.prepare(source()))
        if len(set(world.gather_objects(self._data.digest))) > 1:
            raise UsageError("The processes read different data; give every node the same files and tokenizer.")

    def sample(self, pairs: int | None = None) -> PairDataset:
        """What the models and settings are checked on: here, always everything."""
        return self._data

    def pairs(self) -> Iterator[Pair]:
        return iter(self._data)

    def epoch_steps(self, pairs_per_step: int) -> int | None:
        return steps_per_epoch(len(self._data), pairs_per_step)

    def steps(self, pairs_per_step: int, progress: Progress, models: Models) -> Generator[StepData, None, None]:
        order = enumerate(step_indices(len(self._data), pairs_per_step, self._seed), start=1)
        for step, indices in itertools.islice(order, progress.step, None):
            yield StepData(self._data, indices, step / steps_per_epoch(len(self._data), pairs_per_step))


class StreamLoader:
    """Rank 0 reads a window of pairs at a time, and sends it to the others."""

    def __init__(self, source: Callable[[], Source], inputs: Inputs, world: World) -> None:
        self._inputs, self._world, self._buffer_size = inputs, world, inputs.config.streaming_buffer_size
        self._reader = cache(lambda: inputs.reader(source()))
        self._origin = world.on_main(lambda: self._reader().source.origin)
        self._processor = world.on_all(lambda: inputs.encoding(self._origin)).processor

    def sample(self, pairs: int | None = None) -> PairDataset:
        """The first pairs, or all."""
        with closing(self._windows(pairs, 0)) as stream:
            return self._inputs.admit(next(stream)[0], before_probes=True)

    def pairs(self) -> Iterator[Pair]:
        return (pair for data, _ in self._windows(self._buffer_size, 0) for pair in data)

    def epoch_steps(self, pairs_per_step: int) -> int | None:
        return None

    def steps(self, pairs_per_step: int, progress: Progress, models: Models) -> Generator[StepData, None, None]:
        """Windows hold whole steps, so that only an epoch's last is short."""
        size = steps_per_epoch(self._buffer_size, pairs_per_step) * pairs_per_step
        config, resumed = self._inputs.config, progress.stream
        for epoch in itertools.count(resumed["epoch"] if resumed else 0):
            with closing(self._windows(size, resumed["rows_before"] if resumed else 0)) as stream:
                for data, rows_before in stream:
                    if resumed and resumed["window"] != data.digest:
                        break
                    batched = BatchedData(self._inputs.admit(data, before_probes=False), None, config.train_batching)
                    for plan in models.plans:
                        check_settings_fit(plan, config, [batched])
                    order = split(epoch_order(len(data), config.shuffle_seed, epoch, rows_before), pairs_per_step)
                    done, resumed = resumed["steps"] if resumed else 0, None
                    for steps, indices in enumerate(order[done:], start=done + 1):
                        position = StreamPosition(epoch=epoch, rows_before=rows_before, window=data.digest, steps=steps)
                        yield StepData(data, indices, epoch, position)
            if resumed:
                raise UsageError(
                    f"Cannot resume from the checkpoint: {self._origin.label} has changed, at or before the rows after "
                    f"row {resumed['rows_before']} that the run was reading. Put them back, or start a new run."
                )

    def _windows(self, pairs: int | None, skipped: int) -> Generator[tuple[PairDataset, int], None, None]:
        world = self._world
        with closing(windows(self._reader, pairs, skipped)) as stream:
            # Skipping to a checkpoint's place may take long.
            window = world.on_main(lambda: next(stream, None), patient=True)
            while window:
                yield PairDataset([window.chunk], self._origin, self._processor), window.rows_before
                window = world.on_main(lambda: next(stream, None))


def open_loader(source: Callable[[], Source], inputs: Inputs, world: World) -> CachedLoader | StreamLoader:
    return (StreamLoader if inputs.config.streaming else CachedLoader)(source, inputs, world)
