"""Gives every rank the same examples: a whole dataset, or those of each step in turn."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from dist_pref.data.batch.plan import epoch_order, split, step_indices, steps_per_epoch
from dist_pref.data.dataset import Chunks, ExampleDataset, windows
from dist_pref.data.example import Example
from dist_pref.data.report import Report
from dist_pref.data.split import Split
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.progress import Progress, StreamPosition
from dist_pref.training.setup.data import BatchedData, OpenSources, eval_sources, train_sources
from dist_pref.training.setup.inputs import Inputs

logger = logging.getLogger(__name__)

# Sees each part of the training data before its first step, and may refuse it.
CheckData = Callable[[BatchedData], None]


class StepData(NamedTuple):
    batched: BatchedData
    indices: np.ndarray
    epoch: float  # after the step
    position: StreamPosition | None = None


class CachedLoader:
    """Each node tokenises the data once, and each rank takes its part of a step by index."""

    def __init__(self, sources: OpenSources, inputs: Inputs, world: World, held_out: Split | None = None) -> None:
        self._inputs, self._data = inputs, world.once_per_node(lambda: inputs.prepare(sources()))
        if len(set(world.gather_objects(self._data.digest))) > 1:
            raise UsageError("The processes read different data; give every node the same files and tokenizer.")
        self.reports, self.held_out = list(self._data.reports), None
        if held_out:
            self._data, self.held_out = held_out.apply(self._data)
            logger.info("%d rows are held out to evaluate on, and %d are left.", len(self.held_out), len(self._data))

    def sample(self, size: int | None = None) -> ExampleDataset:
        """What the models and settings are checked on: here, always everything."""
        return self._data

    def examples(self) -> Iterator[Example]:
        return iter(self._data)

    def epoch_steps(self, per_step: int) -> int | None:
        return steps_per_epoch(len(self._data), per_step)

    def steps(self, per_step: int, progress: Progress, check: CheckData) -> Generator[StepData, None, None]:
        check(batched := self._inputs.batched(self._data, is_trained=True))
        order = enumerate(step_indices(len(self._data), per_step, batched.seed), start=1)
        for step, indices in itertools.islice(order, progress.step, None):
            yield StepData(batched, indices, step / steps_per_epoch(len(self._data), per_step))


class StreamLoader:
    """Rank 0 reads a window of examples at a time, and sends it to the others."""

    held_out = None

    def __init__(self, sources: OpenSources, inputs: Inputs, world: World) -> None:
        self._inputs, self._world, self._buffer_size = inputs, world, inputs.config.streaming_buffer_size
        self._readers = cache(lambda: inputs.readers(sources()))
        origins = world.on_main(lambda: [reader.source.origin for reader in self._readers()])
        world.on_all(lambda: inputs.encodings(origins))
        self._label = " + ".join(origin.label for origin in origins)
        # Of the pass that has read the most rows.
        self.reports: list[Report] = []

    def sample(self, size: int | None = None) -> ExampleDataset:
        """The first examples, or all."""
        with closing(self._windows(size, 0)) as stream:
            return self._inputs.admit(next(stream)[0], before_probes=True)

    def examples(self) -> Iterator[Example]:
        return (example for data, _ in self._windows(self._buffer_size, 0) for example in data)

    def epoch_steps(self, per_step: int) -> int | None:
        return None

    def steps(self, per_step: int, progress: Progress, check: CheckData) -> Generator[StepData, None, None]:
        """Windows hold whole steps, so that only an epoch's last is short."""
        size = steps_per_epoch(self._buffer_size, per_step) * per_step
        inputs, resumed = self._inputs, progress.stream
        for epoch in itertools.count(resumed["epoch"] if resumed else 0):
            with closing(self._windows(size, resumed["rows_before"] if resumed else 0)) as stream:
                for data, rows_before in stream:
                    if resumed and resumed["window"] != data.digest and not inputs.config.allow_changed_data:
                        break
                    check(batched := inputs.batched(inputs.admit(data, before_probes=False), is_trained=True))
                    order = split(epoch_order(len(data), batched.seed, epoch, rows_before), per_step)
                    done, resumed = resumed["steps"] if resumed else 0, None
                    for steps, indices in enumerate(order[done:], start=done + 1):
                        position = StreamPosition(epoch=epoch, rows_before=rows_before, window=data.digest, steps=steps)
                        yield StepData(batched, indices, epoch, position)
            if resumed and not inputs.config.allow_changed_data:
                raise UsageError(
                    f"Cannot resume from the checkpoint: {self._label} has changed, at or before the rows after row "
                    f"{resumed['rows_before']} that the run was reading. Put them back, set allow_changed_data, "
                    "or start a new run."
                )
            resumed = None

    def _windows(self, size: int | None, skipped: int) -> Generator[tuple[ExampleDataset, int], None, None]:
        world = self._world
        with closing(windows(self._readers, size, skipped)) as stream:
            # Skipping to a checkpoint's place may take long.
            window = world.on_main(lambda: next(stream, None), no_timeout=True)
            while window:
                self.reports = max(window.reports, self.reports, key=lambda each: sum(one.rows for one in each))
                yield ExampleDataset(Chunks([window.chunk]), window.reports, self._inputs.processor), window.rows_before
                window = world.on_main(lambda: next(stream, None))


Loader = CachedLoader | StreamLoader


def training_loader(inputs: Inputs, world: World, earlier: Split | None = None) -> Loader:
    """`earlier` is the split of a run that is resumed or evaluated."""
    config, sources = inputs.config, partial(train_sources, inputs.config, inputs.tables)
    if config.streaming:
        return StreamLoader(sources, inputs, world)
    size = config.test_split_size
    return CachedLoader(sources, inputs, world, earlier or (Split(size) if size else None))


def evaluation_sets(
    inputs: Inputs, world: World, training: Loader | None, split: Split | None = None
) -> dict[str, BatchedData]:
    """By name, which may be empty. Without `training`, the training data serves if the config names no other."""
    config, kind = inputs.config, StreamLoader if inputs.config.streaming else CachedLoader
    sets = {}
    if config.test_split_size and (held_out := (training or training_loader(inputs, world, split)).held_out):
        sets[""] = held_out
    for name, sources in eval_sources(config, inputs.tables, held_out=training is not None).items():
        sets[name] = kind(sources, inputs, world).sample()
    return {name: inputs.batched(data, is_trained=False) for name, data in sets.items()}
