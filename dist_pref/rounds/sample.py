"""Writes a model's answers to a file of ranked lists, which is also all that a resumed job needs."""

import fcntl
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO

from dist_pref.common.hashing import hash_json
from dist_pref.common.log import guarding_log, json_line
from dist_pref.data.read.columns import SAMPLE_ID_COLUMN, Row
from dist_pref.errors import UsageError, as_usage_error
from dist_pref.rounds.options import SampleOptions
from dist_pref.rounds.prompts import Prompt
from dist_pref.rounds.rewards import reward_name
from dist_pref.rounds.sampling import Answered, Sampling, sampling
from dist_pref.training.config import Config
from dist_pref.training.setup.data import train_sources
from dist_pref.training.setup.objects import taking_objects

logger = logging.getLogger(__name__)

# These keys describe the data that holds the prompts. `train` would apply them to the file of answers too.
_KEYS_OF_PROMPTS = ("datasets", "dataset_config", "dataset_train_split")


def sample(
    config: Config | None = None, *, model: Any = None, tokenizer: Any = None, dataset: Any = None, **keys: Any
) -> dict[str, float]:
    """Generates answers to the prompts of the training data, and writes them to `output_path`. Returns their summary.

    `keys` are the flags of `dist-pref sample`, and any keys that override `config`. `reward` may also be a function.
    A loaded model, a tokenizer and a `datasets.Dataset` replace the keys that would name them.
    """
    options = SampleOptions.take_from(keys)
    if options.server_url and model is not None:
        raise UsageError("The server would generate with its own model, and not with `model`; remove one of the two.")
    with ExitStack() as held:
        config = Config(**keys) if config is None else config.with_keys(keys)
        if config.test_split_size:
            raise UsageError(
                "test_split_size would hold out other prompts in each round, so a later round would train on them. "
                "Hold prompts out with eval_dataset_name, or give --test_split_size null to answer every prompt."
            )
        ours, objects = held.enter_context(taking_objects(config, model, None, tokenizer, dataset, None))
        held.enter_context(guarding_log())
        job = held.enter_context(sampling(ours, options, lambda: train_sources(ours, objects.tables), objects))
        world, path = job.backend.world, Path(options.output_path)
        # Only rank 0 has the file, and only it makes the calls below that use the file.
        file: Any = world.on_all(lambda: held.enter_context(_held_open(path)) if world.is_main else None)
        ids = _sample_ids(job)
        if done := world.on_main(lambda: _keep_whole_rows(file, ids), no_timeout=True):
            logger.info("%s already holds %d of the %d rows.", path, done, len(ids))
        pending = zip(ids[done:], job.prompts[done:], strict=True)
        for answered in job.answer(done):
            rows = [_as_row(*next(pending), each, is_scored=options.reward is not None) for each in answered]
            world.on_main(partial(_append, file, rows))
        summary = world.on_main(lambda: _summarise(file, options), no_timeout=True)
        _advise_on_training(config, path)
        return summary


def _advise_on_training(config: Config, path: Path) -> None:
    if config.dataset_test_split and not config.eval_dataset_name:
        logger.warning(
            "Before you train on %s with this config, name the held-out data in eval_dataset_name. "
            "Otherwise dataset_test_split would take its rows from that file.", path,
        )  # fmt: skip
    if flags := [f"--{key} null" for key in _KEYS_OF_PROMPTS if config.is_changed(key)]:
        logger.info("To train on all of %s with this config, also give: %s", path, " ".join(flags))


def _sample_ids(job: Sampling) -> list[str]:
    options = job.options
    settings = job.generator.identity, job.inputs.config.seed, reward_name(options.reward)
    sizes = options.num_generations, options.temperature, options.top_p
    return [hash_json([settings, sizes, row, each.ids, each.room])[:16] for row, each in enumerate(job.prompts)]


def _as_row(sample_id: str, prompt: Prompt, answered: Answered, *, is_scored: bool) -> Row:
    """Leaves out an answer that the reward could not score, since it has no place in the ranking."""
    answers = [each for each, score in zip(*answered, strict=True) if score is not None or not is_scored]
    scores = [score for score in answered.scores if score is not None] if is_scored else None
    first = {SAMPLE_ID_COLUMN: sample_id}
    return first | prompt.as_row(answers, scores) | first  # the source may have had one too


@contextmanager
def _held_open(path: Path) -> Iterator[BinaryIO]:
    """Locks the file against other jobs. The system releases the lock when the process ends, even by a kill."""
    with as_usage_error("Cannot write to output_path"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another job is writing to {path}. Stop it, or choose another output_path.") from None
        yield file
    finally:
        with suppress(OSError):  # a write that has failed fails again here
            file.close()


def _keep_whole_rows(file: BinaryIO, ids: Sequence[str]) -> int:
    """Returns how many of the job's rows the file holds, and removes a last one that a kill has cut off."""
    file.seek(0)
    rows = size = 0
    for line in file:
        opening = json_line({SAMPLE_ID_COLUMN: ids[rows]}).removesuffix("}").encode() if rows < len(ids) else None
        if not opening or not opening.startswith(line[: len(opening)]):
            raise UsageError(
                f"Line {rows + 1} of {file.name} is not what this job would write: it comes from other prompts, "
                "another model, other settings, or not from `sample`. Choose another output_path, or delete the file."
            )
        if line.endswith(b"\n"):
            rows, size = rows + 1, size + len(line)
    with as_usage_error("Cannot write to output_path"):
        file.truncate(size)
    return rows


def _append(file: BinaryIO, rows: Iterable[Row]) -> None:
    with as_usage_error("Cannot write to output_path", fix="The same command goes on from here."):
        # A table's other columns may hold values that JSON lacks, such as dates.
        file.write("".join(json_line(json.loads(json.dumps(row, default=str))) + "\n" for row in rows).encode())
        file.flush()
        os.fsync(file.fileno())


def _summarise(file: BinaryIO, options: SampleOptions) -> dict[str, float]:
    file.seek(0)
    counts, scores = Counter[str](), list[float]()
    for row in map(json.loads, file):
        answers = row.get("completions", row.get("completions_ids"))
        counts.update(rows=1, answers=len(answers), unfinished=sum(row["unfinished"]))
        counts.update(equal=len(answers) > 1 and all(each == answers[0] for each in answers))
        scores += row["scores"] or ()
    summary: dict[str, float] = {name: counts[name] for name in ("rows", "answers", "unfinished")}
    logger.info(
        "%s holds %d answers to %d prompts, of which %d are unfinished. %s",
        file.name, counts["answers"], counts["rows"], counts["unfinished"],
        f"Their mean reward is {fmean(scores):.4g}." if scores else "They need scores before they can be trained on.",
    )  # fmt: skip
    if unscored := counts["rows"] * options.num_generations - counts["answers"]:
        logger.warning("%d more answers were left out, because the reward gave them no score.", unscored)
    if counts["equal"] > counts["rows"] / 2:
        fix = "A server may decode greedily unless the model's generation config has do_sample: true."
        logger.warning(
            "%d prompts got the same answer every time. %s",
            counts["equal"], fix if options.server_url else "A higher temperature gives more variety.",
        )  # fmt: skip
    return summary | ({"mean_reward": fmean(scores)} if scores else {})
