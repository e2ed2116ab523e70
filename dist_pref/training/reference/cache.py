"""The reference's log-probs. Those of a whole dataset are cached on disk, under a hash of all that they depend on."""

import json
import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dist_pref.backends.base import Backend
from dist_pref.data.batch.device_batch import RankBatch
from dist_pref.data.batch.plan import epoch_order
from dist_pref.errors import UsageError
from dist_pref.losses.objective import discounted_sums
from dist_pref.models.score.scorer import Scorer
from dist_pref.training.config import Config
from dist_pref.training.output.reporting import progress_bar
from dist_pref.training.reference.stored import cells, most_answers, row_names, select_rows
from dist_pref.training.setup.data import BatchedData

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def reference_logps(reference: Scorer, batch: RankBatch, ld_alpha: float | None) -> Tensor:
    """The log-probs of this rank's examples, as `discounted_sums` gives them."""
    tokens, lengths, _ = reference(batch, trains=False)
    return discounted_sums(tokens.logps, lengths, batch.pairing, ld_alpha)


def cached_reference_logps(
    batched: BatchedData, reference: Scorer, fingerprint: str, backend: Backend, config: Config
) -> Tensor:
    """[answers, examples], in host memory. `reference` runs only if they are not on disk."""
    world, answers = backend.world, most_answers(batched.data)
    depends_on = {
        "format_version": FORMAT_VERSION,
        "reference": fingerprint,
        "data": batched.data.digest,
        "ld_alpha": config.ld_alpha,
        # The policy's rounding must be the reference's, or the first rewards are not 0.
        "arithmetic": [
            world.device.type,
            str(backend.compute_dtype),
            bool(backend.compute_dtype and backend.casts_weights),
            config.layout,
        ],
    }
    if reference.is_rounded:  # scores without this key are of weights that were rounded to nearest
        depends_on["rounding"] = "thresholds"
    key = json.dumps(depends_on, sort_keys=True)
    file = _folder(config) / f"{xxhash.xxh3_128_hexdigest(key.encode())}.safetensors"
    logps = world.on_main(lambda: _read(file, key, answers, config.ld_alpha), no_timeout=True)
    if logps is not None:
        logger.info("Read the reference's scores from %s.", file)
        return logps
    world.on_main(lambda: _check_can_write(file.parent, len(batched.data)), no_timeout=True)
    scores = _score(batched, reference, backend, config)
    world.on_main(lambda: _write(file, key, scores, row_names(answers, config.ld_alpha)), no_timeout=True)
    return scores


def check_reference_cache(config: Config) -> None:
    """Before any model loads. A folder that holds scores may be read-only, since they may be this run's."""
    if config.precompute_ref_log_probs and not any(_folder(config).glob("*.safetensors")):
        _check_can_write(_folder(config), examples=1)


def _folder(config: Config) -> Path:
    return Path(config.ref_cache_dir or Path(config.output_dir, "ref_cache"))


def _check_can_write(folder: Path, examples: int) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2 * examples * torch.float32.itemsize))
    except OSError as error:
        raise UsageError(f"Cannot write the reference's scores to {folder}: {error}. Set ref_cache_dir.") from error


def _score(batched: BatchedData, reference: Scorer, backend: Backend, config: Config) -> Tensor:
    data, world = batched.data, backend.world
    batching = batched.batching
    if size := config.precompute_ref_batch_size:
        batching = replace(batching, per_device=size, accumulation=1)
    order = epoch_order(len(data), batched.seed, 0)
    logps = torch.zeros(len(row_names(most_answers(data), config.ld_alpha)), len(data), device=world.device)
    layouts, has_experts = [reference.plan.layout_for(data.lengths)], bool(reference.plan.top_k)
    with progress_bar("Reference", len(data), "row", config) as progress:
        for micro_batch in batching.plan(order, data.lengths, world.data_size, layouts, has_experts=has_experts):
            batch = RankBatch(data, micro_batch, world, [reference.plan], may_pad=batching.may_pad_rows)
            logps[cells(data, batch, config.ld_alpha)] = reference_logps(reference, batch, config.ld_alpha)
            progress.update(sum(batch.counts))
    if not world.sum(logps).isfinite().all():
        raise UsageError("Some of the reference's log-probs are not finite; use bf16 or float32 in place of fp16.")
    return logps.cpu()


def _metadata(key: str, logps: Tensor) -> dict[str, str]:
    return {"depends_on": key, "checksum": xxhash.xxh3_128_hexdigest(logps.numpy().tobytes())}


def _read(file: Path, key: str, answers: int, ld_alpha: float | None) -> Tensor | None:
    if not file.exists():
        return None
    with suppress(OSError, ValueError, SafetensorError), safe_open(file, "pt") as stored:
        logps, metadata = stored.get_tensor("logps"), stored.metadata() or {}
        names = metadata.pop("rows", None)
        if metadata == _metadata(key, logps) and (own := select_rows(logps, names, answers, ld_alpha)) is not None:
            return own
    logger.warning("%s is damaged; computing it again.", file)
    return None


def _write(file: Path, key: str, logps: Tensor, rows: list[str]) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=file.parent) as staging:
            save_file({"logps": logps}, Path(staging, file.name), _metadata(key, logps) | {"rows": json.dumps(rows)})
            Path(staging, file.name).replace(file)
    except (OSError, SafetensorError) as error:  # this run has the scores in memory
        logger.warning("Cannot write %s, so the next run will compute the reference's scores again: %s", file, error)
    else:
        logger.info("Precomputed the reference's scores into %s.", file)
