"""The reference: its model while that is needed, the scores that it has given, and its part of a checkpoint."""

from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.common.host import collect_garbage
from dist_pref.data.batch.ahead import Ahead
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.micro_batch import MicroBatch
from dist_pref.data.batch.steps import epoch_order
from dist_pref.data.dataset import ExampleDataset
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.score.scorer import Scorer
from dist_pref.training import upgrade
from dist_pref.training.checkpoint.folders import explaining_writes
from dist_pref.training.config import Config
from dist_pref.training.output.reporting import progress_bar
from dist_pref.training.planning import Planning
from dist_pref.training.reference.cache import CachedScores
from dist_pref.training.reference.store import VERSION, ScoreStore
from dist_pref.training.setup.data import BatchedData

# In a checkpoint: the weights of a reference that moves, and the scores of one that does not.
WEIGHTS_FILE, SCORES_FILE = "reference.safetensors", "reference_scores.safetensors"


class Reference:
    """Every rank makes the same calls."""

    def __init__(self, scorer: Scorer, fingerprint: str, config: Config, *, is_policy: bool) -> None:
        """`is_policy` means that the reference runs on the policy's weights, such as with the adapter turned off."""
        self.scorer: Scorer | None = scorer  # None once the model is freed
        self.fingerprint = fingerprint
        self._config, self._is_policy = config, is_policy
        self._backend: Backend = scorer.backend
        self._world = scorer.backend.world
        self._stores: dict[str, ScoreStore] = {}  # by each dataset's digest

    def scores(self, data: ExampleDataset, micro_batch: MicroBatch, batch: RankBatch) -> Tensor:
        """Returns the log-probs of this rank's rows, as `discounted_sums` does. Stored scores save the forward."""
        if not self.runs_on(data):
            return self._stores[data.digest].of_part(micro_batch)
        assert self.scorer
        tokens, lengths, _ = self.scorer(batch, trains=False)
        logps = discounted_sums(tokens.logps, lengths, batch.pairing, self._config.ld_alpha)
        if store := self._stores.get(data.digest):
            store.add(micro_batch, logps)
        return logps

    def runs_on(self, data: ExampleDataset) -> bool:
        """Whether scoring rows of `data` takes a forward, since not all of their scores are stored."""
        store = self._stores.get(data.digest)
        return not (store and store.is_complete)

    def remember_scores_of(self, datasets: Iterable[BatchedData]) -> None:
        """Stores these datasets' scores for later epochs and evaluations. Not for a moving reference, or a stream."""
        if not self.scorer or self._config.sync_ref_model or self._config.streaming:
            return
        for part in (part for batched in datasets for part in batched.parts):
            self._stores[part.data.digest] = ScoreStore(part.data, self._world, self._config.ld_alpha)

    def share_graphs_with(self, policy: Scorer) -> None:
        """All CUDA graphs take their memory from one pool, which the policy owns."""
        self.scorer = self.scorer and replace(self.scorer, graphs=policy.graphs)

    def forget_scores(self) -> None:
        """Makes the model run in every step, as in a first epoch. Precomputed scores are kept."""
        if self.scorer:
            self._stores.clear()

    @property
    def has_scored_all(self) -> bool:
        """Whether the model is still held, although it will not be needed again."""
        return bool(self.scorer and self._stores) and all(store.is_complete for store in self._stores.values())

    def free_model(self) -> None:
        assert self.scorer
        if not self._is_policy:
            self._backend.release(self.scorer.wrapper)
        self.scorer = None
        collect_garbage(self._world.device)

    def precompute(self, datasets: Iterable[BatchedData], planning: Planning) -> None:
        """Scores all the data now, or reads its scores from `ref_cache_dir`. The model can then be freed."""
        assert self.scorer
        for part in (part for batched in datasets for part in batched.parts):
            store = self._stores[part.data.digest] = ScoreStore(part.data, self._world, self._config.ld_alpha)
            cached = CachedScores(self._config, self.scorer, self.fingerprint, part.data.digest, store)
            if not cached.load():
                self._score_all(part, planning)
                if not store.gathered().isfinite().all():
                    raise UsageError(
                        "Some of the reference's log-probs are not finite; use bf16 or float32 in place of fp16."
                    )
                cached.save()

    def _score_all(self, batched: BatchedData, planning: Planning) -> None:
        assert self.scorer
        data, plans = batched.data, [self.scorer.plan]
        batched = batched._replace(planner=batched.planner.for_precomputing(self._config.precompute_ref_batch_size))
        with progress_bar("Reference", len(data), "row", self._config) as progress:
            micro_batches = planning.plan(batched, epoch_order(len(data), batched.seed, 0), plans)
            ahead = Ahead(data, micro_batches, self._world, plans, batched.planner.max_tokens)
            for micro_batch in micro_batches:
                batch = RankBatch(data, micro_batch, self._world, plans, ahead.take(micro_batch))
                self.scores(data, micro_batch, batch)
                progress.update(len(micro_batch.rows))

    @torch.no_grad()
    def move_towards(self, policy: Scorer) -> None:
        """For `sync_ref_model`, as in TR-DPO: Gorbatovski et al. 2024, arXiv:2404.09656."""
        goals = self._backend.full_parameters(policy.wrapper)
        for (_, goal), (_, weight) in zip(goals, self._weights(write=True), strict=True):
            weight.lerp_(goal.to(weight), self._config.ref_model_mixup_alpha)

    def save(self, checkpoint: Path) -> None:
        """Adds to a checkpoint what a resumed run needs. Precomputed scores are in their cache instead."""
        tensors, file = {}, checkpoint / (WEIGHTS_FILE if self._config.sync_ref_model else SCORES_FILE)
        if self._config.sync_ref_model:
            spiller = self._config.spiller()
            for name, weight in self._weights():
                if self._world.is_main:
                    tensors[name] = spiller.hold(weight.to("cpu", copy=True))
        elif self._stores and not self._config.precompute_ref_log_probs:
            for digest, store in self._stores.items():
                if store.is_known.any():
                    tensors[f"{digest}.logps"] = store.gathered()
                    tensors[f"{digest}.known"] = torch.from_numpy(store.is_known)
        else:
            return
        write = explaining_writes(checkpoint.parent)(lambda: save_file(tensors, file, VERSION))
        self._world.on_main(write, no_timeout=True)

    def load(self, checkpoint: Path, version: int, files: Container[str]) -> None:
        """`version` is the checkpoint's format, and `files` are the names in its index."""
        if self._config.sync_ref_model:
            self._load_weights(checkpoint / WEIGHTS_FILE)
        elif self.scorer and SCORES_FILE in files and upgrade.has_usable_scores(version, self.scorer.is_rounded):
            self._load_scores(checkpoint / SCORES_FILE)

    @torch.no_grad()
    def _load_weights(self, file: Path) -> None:
        world, weights = self._world, dict[str, Tensor]()
        world.on_main(lambda: weights.update(_read(file)[0]), no_timeout=True)
        for name, weight in self._weights(write=True):
            world.from_main(weight.copy_(weights[name]) if world.is_main else weight)

    def _load_scores(self, file: Path) -> None:
        """A dataset that has changed since the checkpoint has another digest, so it is scored again."""
        tensors, metadata = self._world.on_main(lambda: _read(file), no_timeout=True)
        for digest, store in self._stores.items():
            stored = tensors.get(f"{digest}.logps")
            if stored is not None and (logps := store.from_file(stored, metadata)) is not None:
                store.restore(logps, np.asarray(tensors[f"{digest}.known"]))

    def _weights(self, *, write: bool = False) -> Iterable[tuple[str, Tensor]]:
        assert self.scorer
        return self._backend.full_parameters(self.scorer.wrapper, write=write)


def _read(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with as_usage_error(f"Cannot read {file}", SafetensorError), safe_open(file, "pt") as stored:
        return load_file(file), stored.metadata() or {}
