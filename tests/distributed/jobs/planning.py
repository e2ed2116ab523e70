"""A run that notes what the planner did with its training steps."""

from unittest import mock

import numpy as np

import dist_pref
from dist_pref.training.planning import Planning


def train(**keys):
    seen, real = set(), Planning.plan

    def plan(self, batched, indices, plans):
        batches = real(self, batched, indices, plans)
        ranks = len(batches[0].parts)
        size = batched.planner.per_device * ranks
        groups = [np.array_split(indices[start : start + size], ranks) for start in range(0, len(indices), size)]
        written = [{row for group in groups for row in group[rank]} for rank in range(ranks)]
        facts = {
            "merged": len(batches) < len(groups),
            "divided": len(batches) > len(groups),
            "moved": any(set(part) - written[rank] for batch in batches for rank, part in enumerate(batch.parts)),
            "split": any(batch.sides for batch in batches),
            "accumulated": len(batches) > 1,
        }
        seen.update(name for name, holds in facts.items() if holds and batched.is_trained)
        return batches

    with mock.patch.object(Planning, "plan", plan):
        dist_pref.train(dist_pref.Config(**keys))
    return {"seen": sorted(seen)}
