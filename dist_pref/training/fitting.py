"""Refuses settings that the probed model cannot honour on this run's data."""

from collections.abc import Sequence

import numpy as np

from dist_pref.errors import UsageError
from dist_pref.models.traits import Traits
from dist_pref.training.config import Config
from dist_pref.training.reference_cache import Reading


def check_settings_fit(traits: Traits, config: Config, readings: Sequence[Reading]) -> None:
    lengths = np.concatenate([np.zeros((0, 3), np.int64), *(reading.data.lengths for reading in readings)])
    if why_padded := traits.why_padded(lengths):
        reason = f"{traits.name} cannot share prompts: {why_padded}"
        if config.sequence_parallel_size > 1:
            raise UsageError(f"{reason}. Sequence parallelism needs that layout; remove sequence_parallel_size.")
        if config.layout == "shared_prompt":
            raise UsageError(f"{reason}. Set layout: padded.")
    if isinstance(traits.head, str):
        asked = {
            "sequence_parallel_size": config.sequence_parallel_size > 1,
            "head_memory_gib": config.is_given("head_memory_gib"),
        }
        for key, is_asked in asked.items():
            if is_asked:
                raise UsageError(f"{traits.name}'s head cannot be fused: {traits.head}. {key} needs that; remove it.")
    for reading in readings:
        reading.batching.check_fits(reading.data.lengths, traits.layout_for(reading.data.lengths))
