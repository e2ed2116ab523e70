"""The losses by name."""

import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dist_pref.common.options import nearest
from dist_pref.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from dist_pref.losses.options import LossOptions
    from dist_pref.losses.pairs import PairLogps

Formula = Callable[[Any, "LossOptions"], "Tensor"]
# What a loss is a function of. The first two get `PairLogps` and give a value for each pair; `chosen` needs no
# rejected answer. The others get `AnswerLogps` and give a value for each example.
Takes = Literal["pairs", "chosen", "ranking", "labels"]
Reward = Literal["logratio", "logp", "mean_logp"]


@dataclass(frozen=True, kw_only=True)
class Loss:
    name: str
    formula: Formula
    reads: frozenset[str]
    needs_reference: bool
    couples_pairs: bool
    reward: Reward  # what the logged rewards are beta times
    takes: Takes = "pairs"
    needs_kl: bool = False
    sorts_pairs: bool = False
    logs_nll: bool = False
    more_metrics: Callable[["PairLogps"], dict[str, "Tensor"]] | None = None

    @property
    def is_pairwise(self) -> bool:
        return self.takes in ("pairs", "chosen")


_BUILT_IN = "dist_pref.losses.formulas"
_LOSSES: dict[str, Loss] = {}


def _losses() -> dict[str, Loss]:
    importlib.import_module(_BUILT_IN)  # registers them; it imports torch
    return _LOSSES


def register_loss(
    name: str,
    *,
    reads: Collection[str] = (),
    needs_reference: bool = True,
    couples_pairs: bool = False,
    **properties: Any,
) -> Callable[[Formula], Formula]:
    """A decorator that makes `formula(pairs, options)`, which returns one loss per pair, a `loss_type`.

    Args:
        reads: The optional keys that the formula honours, such as "label_smoothing", or "f_divergence_type" if it uses
            `pairs.scores` or `pairs.margin`. Setting a key that no chosen loss reads is an error.
        needs_reference: If no chosen loss does, no reference model is loaded.
        couples_pairs: Whether one pair's loss depends on the other pairs of its micro-batch.
        **properties: The other fields of `Loss`. They serve the built-in losses, and may change.
    """
    properties.setdefault("reward", "logratio" if needs_reference else "logp")

    def register(formula: Formula) -> Formula:
        if name in _losses():
            raise UsageError(f"A loss named {name!r} is already registered; choose another name.")
        _LOSSES[name] = Loss(
            name=name,
            formula=formula,
            reads=frozenset(reads),
            needs_reference=needs_reference,
            couples_pairs=couples_pairs,
            **properties,
        )
        return formula

    return register


def find_loss(loss_type: str) -> Loss:
    """Look up `name`, or `module:name` after importing the module that registers it."""
    module, _, name = loss_type.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except (ModuleNotFoundError, TypeError) as error:
            fix = "Give a module's name, not its path, and put its folder on PYTHONPATH."
            raise UsageError(f"loss_type {loss_type!r}: {error}. {fix}") from error
    if name not in _losses():
        raise UsageError(f"Unknown loss_type {name!r}.{nearest(name, _LOSSES)} The losses are: {', '.join(_LOSSES)}.")
    return _LOSSES[name]


def readers_of(key: str) -> list[str]:
    return [name for name, loss in _losses().items() if key in loss.reads]


def optional_keys() -> list[str]:
    """Those that only some of the built-in losses read."""
    return sorted(
        {
            key
            for loss in _losses().values()
            if getattr(loss.formula, "__module__", "") == _BUILT_IN
            for key in loss.reads
        }
    )
