"""Takes one short step of the configured run, on its real backend, and records what it computed."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.micro_batches import Batching
from dist_pref.data.pairs import PairDataset
from dist_pref.errors import UsageError
from dist_pref.kernels.records import TokenScores
from dist_pref.models.scoring import Scorer
from dist_pref.training.config import Config
from dist_pref.training.models import Models
from dist_pref.training.passes import run_pairs
from dist_pref.training.shares import Share

# Every backend's gradient can be read off one SGD step. So long a step drowns the rounding of the weights.
_LEARNING_RATE = 2.0**16
_MOST_TRIES = 24


class Observed(NamedTuple):
    policy: TokenScores  # [2, pairs, longest answer]
    reference: Tensor | None
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]  # on rank 0


def observe(data: PairDataset, indices: np.ndarray, models: Models, backend: Backend, config: Config) -> Observed:
    size = config.per_device_train_batch_size
    policy = _token_scores(models.policy, data, indices, size, backend)
    reference = _token_scores(models.reference, data, indices, size, backend).logps if models.reference else None
    before = backend.weights_on_main(models.policy.wrapper, only_trained=True)
    for _ in range(_MOST_TRIES):  # loss scaling skips steps until it has found its level
        loss = run_pairs(data, indices, config.train_batching, models, backend, config)["loss"]
        if math.isfinite(grad_norm := backend.step(_LEARNING_RATE)):
            after = backend.weights_on_main(models.policy.wrapper, only_trained=True)
            gradients = {name: (before.pop(name).float() - after.pop(name)) / _LEARNING_RATE for name in list(before)}
            return Observed(policy, reference, loss, grad_norm, gradients)
    raise UsageError("The gradient is not finite; use bf16 or float32 in place of fp16.")


@torch.no_grad()
def _token_scores(scorer: Scorer, data: PairDataset, indices: np.ndarray, size: int, backend: Backend) -> TokenScores:
    world, longest = backend.world, int(data.lengths[indices, 1:].max())
    parts = []
    for micro_batch in Batching(size).plan(indices, data.lengths, world.data_size, []):
        share = Share(data, micro_batch, backend)
        (scores, _), _ = share.score(scorer, statistics=True, collision=True)
        fields = torch.stack([field for field in scores if field is not None])
        padded = torch.nn.functional.pad(fields, (0, longest - fields.shape[-1]))
        parts.append(world.join_shares(padded.mT, share.counts).mT)
    return TokenScores(*torch.cat(parts, 2).cpu())
