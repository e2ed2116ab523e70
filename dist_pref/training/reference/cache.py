"""Precomputed reference scores on disk. Each dataset has a file, whose name hashes all that the scores depend on."""

import json
import logging
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dist_pref.errors import as_usage_error
from dist_pref.models.score.scorer import Scorer
from dist_pref.training.config import Config
from dist_pref.training.reference.store import VERSION, ScoreStore

logger = logging.getLogger(__name__)


class CachedScores:
    """The cache file of one `ScoreStore`. Every rank makes the same calls, and rank 0 reads and writes."""

    def __init__(self, config: Config, scorer: Scorer, fingerprint: str, digest: str, store: ScoreStore) -> None:
        backend = scorer.backend
        depends_on = {
            "format_version": 1,  # changing this would make every existing file unreachable
            "reference": fingerprint,
            "data": digest,
            "ld_alpha": config.ld_alpha,
            # The reference must round as the policy does, or the first rewards are not 0.
            "arithmetic": [
                backend.world.device.type,
                str(backend.compute_dtype),
                bool(backend.compute_dtype and backend.casts_weights),
                config.layout,
            ],
        }
        if scorer.is_rounded:
            depends_on["rounding"] = "thresholds"
        self._key, self._store, self._world = json.dumps(depends_on, sort_keys=True), store, backend.world
        self._file = _folder(config) / f"{xxhash.xxh3_128_hexdigest(self._key.encode())}.safetensors"

    def load(self) -> bool:
        """Fills the store from the file. If there is none, returns False, after checking that one can be written."""
        logps = self._world.on_main(self._read, no_timeout=True)
        if logps is None:
            self._world.on_main(lambda: _check_can_write(self._file.parent, self._store.size), no_timeout=True)
            return False
        self._store.restore(logps)
        logger.info("Read the reference's scores from %s.", self._file)
        return True

    def save(self) -> None:
        self._world.on_main(self._write, no_timeout=True)

    def _proof(self, logps: Tensor) -> dict[str, str]:
        return {"depends_on": self._key, "checksum": xxhash.xxh3_128_hexdigest(logps.numpy().tobytes())}

    def _read(self) -> Tensor | None:
        if not self._file.exists():
            return None
        with suppress(OSError, ValueError, SafetensorError), safe_open(self._file, "pt") as file:
            stored, metadata = file.get_tensor("logps"), file.metadata() or {}
            is_whole = metadata.items() >= self._proof(stored).items()
            if is_whole and (logps := self._store.from_file(stored, metadata)) is not None:
                return logps
        logger.warning("%s is damaged; computing it again.", self._file)
        return None

    def _write(self) -> None:
        file, logps = self._file, self._store.gathered()
        try:
            with tempfile.TemporaryDirectory(dir=file.parent) as staging:
                save_file({"logps": logps}, Path(staging, file.name), self._proof(logps) | VERSION)
                Path(staging, file.name).replace(file)
        except (OSError, SafetensorError) as error:  # this run has the scores in memory, so it can go on
            logger.warning(
                "Cannot write %s, so the next run will compute the reference's scores again: %s", file, error
            )
        else:
            logger.info("Precomputed the reference's scores into %s.", file)


def check_reference_cache(config: Config) -> None:
    """Refuses a cache folder that cannot be written to, unless it already has scores, which may be this run's."""
    if config.precompute_ref_log_probs and not any(_folder(config).glob("*.safetensors")):
        _check_can_write(_folder(config), scores=2)


def _folder(config: Config) -> Path:
    return Path(config.ref_cache_dir or Path(config.output_dir, "ref_cache"))


def _check_can_write(folder: Path, scores: int) -> None:
    with as_usage_error(f"Cannot write the reference's scores to {folder}", fix="Set ref_cache_dir."):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(scores * torch.float32.itemsize))
