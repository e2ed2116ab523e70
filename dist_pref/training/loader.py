"""Gives every rank the same examples: a whole dataset, or those of each step in turn."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from dist_pref.data.batch.steps import epoch_order, split, step_indices, steps_per_epoch
from dist_pref.data.dataset import Chunks, ExampleDataset, windows
from dist_pref.data.example import Example
from dist_pref.data.read.sources import Origin
from dist_pref.data.report import Report
from dist_pref.data.split import Split
from dist_pref.errors import UsageError
from dist_pref.parallel.world import World
from dist_pref.training.checkpoint.identity import RunIdentity
from dist_pref.training.config import Config
from dist_pref.training.progress import Progress, StreamPosition
from dist_pref.training.setup.data import BatchedData, DataSummary, OpenSources, Overlap, eval_sources, train_sources
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.sources import Sources

logger = logging.getLogger(__name__)

# Is called with the training data, or with each window of a stream, before it is trained on. It may raise.
CheckData = Callable[[BatchedData], None]


class StepData(NamedTuple):
    batched: BatchedData
    indices: np.ndarray
    epoch: float  # as it is logged after this step
    position: StreamPosition | None = None
    ends_window: bool = False  # whether a stream must read more rows for the next step


class _Opened(NamedTuple):
    """A dataset's files or tables, of which only the first rows have been read."""

    sources: OpenSources  # only the ranks that read data call this
    origins: list[Origin]

    @classmethod
    def on(cls, world: World, open_sources: OpenSources, *, streams: bool) -> Self:
        sources = cache(open_sources)
        run = world.on_main if streams else world.once_per_node
        return cls(sources, run(lambda: [source.origin for source in sources()]))


class CachedLoader:
    """Each node tokenises the data once, and each rank takes its part of a step by index."""

    def __init__(self, opened: _Opened, inputs: Inputs, world: World, held_out: Split | None = None) -> None:
        self._inputs, self._data = inputs, world.once_per_node(lambda: inputs.prepare(opened.sources()))
        if len(set(world.gather_objects(self._data.digest))) > 1:
            raise UsageError("The processes read different data; give every node the same files and tokenizer.")
        self.reports, self.held_out = list(self._data.reports), None
        if held_out:
            self._data, self.held_out = held_out.apply(self._data)
            logger.info("%d rows are held out to evaluate on, and %d are left.", len(self.held_out), len(self._data))

    def sample(self, size: int | None = None) -> ExampleDataset:
        """Returns all the data. `size` only limits a stream."""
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

    def __init__(self, opened: _Opened, inputs: Inputs, world: World) -> None:
        self._inputs, self._world, self._buffer_size = inputs, world, inputs.config.streaming_buffer_size
        self._readers = cache(lambda: inputs.readers(opened.sources()))
        self._label = " + ".join(origin.label for origin in opened.origins)
        # The reports of whichever pass over the stream has read the most rows.
        self.reports: list[Report] = []

    def sample(self, size: int | None = None) -> ExampleDataset:
        """Returns the first `size` examples, or all of them."""
        with closing(self._windows(size, 0)) as stream:
            return self._inputs.checked(next(stream)[0])

    def examples(self) -> Iterator[Example]:
        return (example for data, _ in self._windows(self._buffer_size, 0) for example in data)

    def epoch_steps(self, per_step: int) -> int | None:
        return None

    def steps(self, per_step: int, progress: Progress, check: CheckData) -> Generator[StepData, None, None]:
        """Each window holds a whole number of steps, so only an epoch's last step can be short."""
        size = steps_per_epoch(self._buffer_size, per_step) * per_step
        inputs, resumed = self._inputs, progress.stream
        for epoch in itertools.count(resumed["epoch"] if resumed else 0):
            with closing(self._windows(size, resumed["rows_before"] if resumed else 0)) as stream:
                for data, rows_before in stream:
                    if resumed and resumed["window"] != data.digest and not inputs.config.allow_changed_data:
                        break
                    check(batched := inputs.batched(inputs.checked(data), is_trained=True))
                    order = split(epoch_order(len(data), batched.seed, epoch, rows_before), per_step)
                    done, resumed = resumed["steps"] if resumed else 0, None
                    for steps, indices in enumerate(order[done:], start=done + 1):
                        position = StreamPosition(epoch=epoch, rows_before=rows_before, window=data.digest, steps=steps)
                        yield StepData(batched, indices, epoch, position, ends_window=steps == len(order))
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


@dataclass(frozen=True)
class TrainingData:
    """A run's training data and evaluation sets, with the `inputs` that were resolved for them."""

    inputs: Inputs
    loader: CachedLoader | StreamLoader
    split: Split | None
    evaluation: dict[str, ExampleDataset]  # by name; the only set, or the held-out rows, have an empty name

    @classmethod
    def read(
        cls,
        config: Config,
        sources: Sources,
        world: World,
        *,
        evaluates: bool = False,
        resumed: RunIdentity | None = None,
        split: Split | None = None,
    ) -> Self:
        """Every rank calls it. A `resumed` run holds out the same rows as before, and so does an earlier `split`."""
        opened = _Opened.on(world, partial(train_sources, config, sources.tables), streams=config.streaming)
        others = _open_evaluation(config, sources, world, held_out=True) if evaluates else {}
        inputs = _resolve(config, sources, world, [opened, *others.values()], resumed)
        if size := config.test_split_size:
            split = (resumed.split(config) if resumed else split) or Split(size)
        loader = StreamLoader(opened, inputs, world) if config.streaming else CachedLoader(opened, inputs, world, split)
        held_out = {"": loader.held_out} if evaluates and loader.held_out else {}
        return cls(inputs, loader, split, held_out | _read_whole(others, inputs, world))

    @cached_property
    def sample(self) -> BatchedData:
        """What the models and the settings are checked on: all the training data, or a stream's first window."""
        return self.inputs.batched(self.loader.sample(self.inputs.config.streaming_buffer_size), is_trained=True)

    @cached_property
    def eval_sets(self) -> dict[str, BatchedData]:
        return {name: self.inputs.batched(data, is_trained=False) for name, data in self.evaluation.items()}

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap(self.evaluation)

    @property
    def datasets(self) -> list[BatchedData]:
        return [self.sample, *self.eval_sets.values()]

    @property
    def evaluation_digest(self) -> str:
        return " ".join(f"{name}:{data.digest}" for name, data in self.evaluation.items())

    def steps(self, per_step: int, progress: Progress, check: CheckData) -> Generator[StepData, None, None]:
        """Yields the rows of each step after `progress`, without end."""

        def check_and_note(batched: BatchedData) -> None:
            check(batched)
            self.overlap.add(batched.data)

        return self.loader.steps(per_step, progress, check_and_note)

    def summary(self) -> DataSummary:
        held_out = self.loader.held_out
        reports = [report for data in self.evaluation.values() if data is not held_out for report in data.reports]
        return DataSummary(self.loader.reports, reports, self.overlap.findings(), len(held_out or ()))


def read_for_evaluation(
    config: Config, sources: Sources, world: World, split: Split | None
) -> tuple[Inputs, dict[str, BatchedData]]:
    """Reads the sets for `evaluate`. If the config names no evaluation data, the training data is scored."""
    if config.test_split_size:
        data = TrainingData.read(config, sources, world, evaluates=True, split=split)
        return data.inputs, data.eval_sets
    opened = _open_evaluation(config, sources, world, held_out=False)
    inputs = _resolve(config, sources, world, list(opened.values()))
    sets = _read_whole(opened, inputs, world)
    return inputs, {name: inputs.batched(data, is_trained=False) for name, data in sets.items()}


def _open_evaluation(config: Config, sources: Sources, world: World, *, held_out: bool) -> dict[str, _Opened]:
    openers = eval_sources(config, sources.tables, held_out=held_out)
    return {name: _Opened.on(world, each, streams=config.streaming) for name, each in openers.items()}


def _resolve(
    config: Config, sources: Sources, world: World, datasets: list[_Opened], resumed: RunIdentity | None = None
) -> Inputs:
    origins = [origin for opened in datasets for origin in opened.origins]
    return world.on_all(lambda: Inputs.resolve(config, sources, origins, resumed))


def _read_whole(sets: dict[str, _Opened], inputs: Inputs, world: World) -> dict[str, ExampleDataset]:
    kind = StreamLoader if inputs.config.streaming else CachedLoader
    return {name: kind(opened, inputs, world).sample() for name, opened in sets.items()}
