"""Turns a recipe into our keys."""

import logging
from collections.abc import Collection
from typing import Any

from dist_pref.errors import UsageError
from dist_pref.training.recipes.other_keys import AXOLOTL, LLAMA_FACTORY, OPEN_INSTRUCT
from dist_pref.training.recipes.rules import IfUnset, Keys, Rule, passed_over
from dist_pref.training.recipes.trl_keys import TRL

logger = logging.getLogger(__name__)

_TRAINERS = (TRL, LLAMA_FACTORY, AXOLOTL, OPEN_INSTRUCT)
TRANSLATED_KEYS = [key for trainer in _TRAINERS for key in trainer.translated]
# The rule for each key of another trainer. A key whose value is null is ignored without asking its rule.
OTHER_KEYS: dict[str, Rule] = {
    key: rule
    for trainer in _TRAINERS
    for key, rule in (dict.fromkeys(trainer.without_effect, passed_over) | trainer.translated | trainer.refused).items()
}


def in_our_keys(recipe: Keys, overriding: Collection[str] = ()) -> dict[str, Any]:
    """Returns the recipe in our keys, and logs those without effect. Of two synonyms, one in `overriding` wins."""
    ours = {key: value for key, value in recipe.items() if key not in OTHER_KEYS}
    if ours.get("bf16") == "auto":  # axolotl's word for our default
        del ours["bf16"]
    idle, faults, defaults = [], [], {}
    for key, value in ((key, value) for key, value in recipe.items() if key in OTHER_KEYS):
        shown = f"{key} is {'set' if isinstance(value, dict | list) else f'{value!r:.40}'}"
        try:
            meant = {} if value is None else OTHER_KEYS[key](value, recipe)
        except UsageError as error:
            faults.append(f"{shown}: {error}")
        except (TypeError, ValueError, AttributeError, KeyError):
            faults.append(f"{shown}, which is not in the form that its own trainer takes.")
        else:
            if not meant and not (value and key in ("dataset_splits", "do_eval")):
                idle.append(key)
            for name, each in meant.items():
                if isinstance(each, IfUnset):
                    defaults[name] = each.value
                    continue
                if name in overriding and key not in overriding:
                    continue
                if (
                    ours.get(name) is None
                    or (name, ours[name]) == ("warmup_steps", 0)
                    or (key in overriding and name not in overriding)
                ):
                    ours[name] = each
                elif str(ours[name]) != str(each):
                    faults.append(f"{key} sets {name}, which has another value too; keep one.")
    if faults:
        raise UsageError("\n".join(faults))
    if idle:
        logger.info("These keys of other trainers have no effect here: %s.", ", ".join(idle))
    return ours | {name: value for name, value in defaults.items() if ours.get(name) is None}
