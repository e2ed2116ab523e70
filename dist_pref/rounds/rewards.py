"""Scores answers, with a reward function or a reward model."""

import asyncio
import inspect
import itertools
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from dist_pref.data.read.values import describe
from dist_pref.errors import UsageError, errors_about
from dist_pref.rounds.options import GenerationOptions
from dist_pref.rounds.prompts import Answer, Prompt
from dist_pref.training.config import Config
from dist_pref.training.rewards import RewardModel

# Takes prompts and the answers to each. Returns a score for each answer, or None where it can give none.
Reward = Callable[[Sequence[Prompt], Sequence[Sequence[Answer]]], list[list[float | None]]]
# A reward model shares only these keys with the model that generates.
_DEVICE_AND_TRUST = ("use_cpu", "bf16", "fp16", "trust_remote_code")


def load_reward(options: GenerationOptions, config: Config) -> Reward | None:
    if (reward := options.reward) is None:
        return None
    if isinstance(reward, str) and options.has_reward_model:
        keys = {key: getattr(config, key) for key in _DEVICE_AND_TRUST if config.is_changed(key)}
        with errors_about("reward names a reward model, since it is not module:function"):
            return partial(_by_model, RewardModel(reward, **keys))
    return partial(_by_function, _imported(reward) if isinstance(reward, str) else reward)


def reward_name(reward: object) -> str | None:
    """Returns a name that stays the same from one process to the next."""
    if isinstance(reward, str | None):
        return reward
    return f"{reward.__module__}:{getattr(reward, '__qualname__', type(reward).__qualname__)}"


def _by_model(
    model: RewardModel, prompts: Sequence[Prompt], answers: Sequence[Sequence[Answer]]
) -> list[list[float | None]]:
    """The model reads text, since its tokenizer and chat template need not be those of the model that generates."""
    if with_ids := [prompt for prompt in prompts if "prompt_ids" in prompt.columns]:
        raise UsageError(f"{with_ids[0].place}: a reward model needs the prompt as text or messages, not as token ids.")
    with errors_about(f"The reward model, in the batch that starts at {prompts[0].place}"):
        scores = model.score(list(map(Prompt.as_text_row, prompts, answers)))
    return [list(map(_as_score, row)) if row else [None] * len(own) for row, own in zip(scores, answers, strict=True)]


def _as_score(value: Any) -> float | None:
    return None if value is None or not math.isfinite(float(value)) else float(value)


def _imported(name: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:  # as in TRL, the module may be a file in the working folder
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"reward {name!r}: {error}. Give module:function, for a module in the working folder or on PYTHONPATH."
        ) from error
    if not callable(function):
        raise UsageError(f"reward {name!r} is {describe(function)}; name a function.")
    return function


def _by_function(
    function: Callable[..., Any], prompts: Sequence[Prompt], answers: Sequence[Sequence[Answer]]
) -> list[list[float | None]]:
    """Each argument is a list with an entry for every answer, as in TRL's GRPOTrainer."""
    entries = []
    for prompt, own in zip(prompts, answers, strict=True):
        for answer, completion in zip(own, prompt.as_text_row(own)["completions"], strict=True):
            ours = {"completions": completion, "completion_ids": answer.ids, "unfinished": answer.is_unfinished}
            entries.append(prompt.columns | ours | {"prompts": prompt.content})
    names = dict.fromkeys(name for entry in entries for name in entry if name != "prompt")
    try:
        given = function(**{name: [entry.get(name) for entry in entries] for name in names})
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it was raised within the function
            raise
        raise UsageError(
            f"The reward function cannot take the arguments {list(names)}: {error}. "
            "Let it name those that it needs, and take the others as **columns."
        ) from error
    if inspect.iscoroutine(given):
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread already runs an event loop
            given = thread.submit(asyncio.run, given).result()
    try:
        scores = list(map(_as_score, given))
    except (TypeError, ValueError):
        scores = []
    if len(scores) != len(entries):
        raise UsageError(
            f"The reward function has returned {describe(given)} for {len(entries)} completions; "
            "it must return a number, or None, for each."
        )
    remaining = iter(scores)
    return [list(itertools.islice(remaining, len(own))) for own in answers]
