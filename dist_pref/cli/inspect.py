"""Shows the tokens that training would score."""

import itertools
import json
from collections.abc import Iterator

from dist_pref.parallel.world import World
from dist_pref.training.config import Config
from dist_pref.training.loader import open_loader
from dist_pref.training.setup.inputs import Inputs

_PAIRS_SHOWN = 3


def inspect_lines(config: Config, *, as_json: bool) -> Iterator[str]:
    """With `as_json`, the ids of every kept pair; else the first pairs, token by token, and the mean lengths."""
    inputs = Inputs(config)
    loader = open_loader(inputs.train_source, inputs, World.alone(on_gpu=False))
    if as_json:
        yield from (json.dumps(pair._asdict()) for pair in loader.pairs())
        return
    data = loader.sample(config.streaming_buffer_size)
    labels = ("prompt (not scored)", "chosen", "rejected")
    for number, pair in enumerate(itertools.islice(data, _PAIRS_SHOWN), start=1):
        yield f"Pair {number}"
        for label, ids in zip(labels, pair, strict=True):
            yield f"  {label}, {len(ids)} tokens:"
            yield f"    text:   {inputs.tokenizer.decode(ids)!r}"
            yield f"    tokens: {' '.join(map(repr, inputs.tokenizer.convert_ids_to_tokens(ids)))}"
    means = ", ".join(f"{label} {mean:.1f}" for label, mean in zip(labels, data.lengths.mean(0), strict=True))
    count = f"The stream's first {len(data)}" if config.streaming else len(data)
    yield f"{count} pairs. Mean tokens: {means}. --json lists the ids of all."
