"""Gives a caller's model the result of its run, and remembers how the model started, so that the run can resume."""

import copy
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from dist_pref.models.in_memory import InMemorySource, give_tokens, write_back
from dist_pref.models.vocabulary import token_tables
from dist_pref.training.setup.models import Models
from dist_pref.training.setup.objects import Objects


class _Start(NamedTuple):
    fingerprint: str  # as the run's checkpoints have it
    model: nn.Module
    tokenizer: Any  # the caller's, before the run gave it any tokens


_STARTS = weakref.WeakKeyDictionary[nn.Module, _Start]()


def give_result(
    objects: Objects,
    models: Models,
    masters: Callable[[], Iterable[tuple[str, Tensor]]],
    *,
    is_rewound: bool,
    has_steps_left: bool,
) -> None:
    """Writes the result into the caller's model and tokenizer, on every rank. `masters` returns the trained weights."""
    inputs, world = models.inputs, models.policy.backend.world
    # A second copy of a whole model is worth its memory only while the run has steps left.
    if inputs.config.save_strategy == "no" or not (has_steps_left or inputs.trains_adapter):
        _STARTS.pop(objects.model, None)
    elif not is_rewound:
        _remember_start(objects, models, has_weights=world.is_main)
    weights = masters()
    if not is_rewound:  # a rewound model got its new tokens from the earlier run
        give_tokens(objects.model, inputs.policy, inputs.tokenizer, inputs.stop_ids())
    if objects.tokenizer is not None:
        inputs.edits.apply(objects.tokenizer)
    write_back(objects.model, models.shell and models.shell.root, weights, world)


def _remember_start(objects: Objects, models: Models, *, has_weights: bool) -> None:
    """Keeps a copy of the caller's model. Only with `has_weights` does it copy the weights that will be overwritten."""
    source, trains_adapter = models.inputs.policy, models.inputs.trains_adapter
    assert isinstance(source, InMemorySource)
    plain = source.model
    grown = [table.parameters() for table in token_tables(plain).values() if source.tokens.new]
    unchanged = {each for each in plain.parameters() if trains_adapter or not each.requires_grad}.difference(*grown)
    copies = {
        id(each): nn.Parameter(each.detach().clone() if has_weights else each.detach(), each.requires_grad)
        for each in objects.model.parameters()
        if each not in unchanged
    }
    model = copy.deepcopy(objects.model, memo={id(each): each for each in unchanged} | copies)
    _STARTS[objects.model] = _Start(models.fingerprint, model, copy.deepcopy(objects.tokenizer))


def rewound(objects: Objects, fingerprint: str) -> Objects | None:
    """Returns the objects that the run with this `fingerprint` began with, if the caller's model has its result."""
    start = _STARTS.get(objects.model) if objects.model is not None else None
    if not start or start.fingerprint != fingerprint:
        return None
    return replace(
        objects,
        model=start.model,
        ref_model=start.model if objects.ref_model is objects.model else objects.ref_model,
        tokenizer=None if objects.tokenizer is None else start.tokenizer,
    )
