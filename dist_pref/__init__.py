"""Fast preference training (DPO and its family) whose update equals plain PyTorch's.

The names here are the public interface. The modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dist_pref.errors import UsageError
from dist_pref.integrations.liger import (
    FusedLinearCPOLoss,
    FusedLinearDPOLoss,
    FusedLinearKTOLoss,
    FusedLinearORPOLoss,
    FusedLinearSimPOLoss,
)
from dist_pref.logps import token_logps
from dist_pref.losses.pairs import PairLogps
from dist_pref.losses.registry import register_loss
from dist_pref.parallel.gather import gather_parameters
from dist_pref.parallel.redirect import redirect_forward
from dist_pref.parallel.sliced_logps import gather_logps

if TYPE_CHECKING:
    from dist_pref.integrations.own_loop import PreferenceLoss
    from dist_pref.training.config import Config
    from dist_pref.training.evaluation import evaluate
    from dist_pref.training.loop import train

__version__ = "0.1.0"
__all__ = [
    "Config",
    "FusedLinearCPOLoss",
    "FusedLinearDPOLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearSimPOLoss",
    "PairLogps",
    "PreferenceLoss",
    "UsageError",
    "evaluate",
    "gather_logps",
    "gather_parameters",
    "redirect_forward",
    "register_loss",
    "token_logps",
    "train",
]

# These bring in transformers and datasets, which a user of the head alone should not wait for.
_SLOW_MODULES = {
    "Config": "training.config",
    "PreferenceLoss": "integrations.own_loop",
    "evaluate": "training.evaluation",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _SLOW_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"dist_pref.{_SLOW_MODULES[name]}"), name)
