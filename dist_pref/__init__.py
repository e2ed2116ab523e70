"""Fast preference training (DPO and its family) whose update equals plain PyTorch's.

The names here are the public interface. The modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dist_pref.errors import UsageError

if TYPE_CHECKING:
    from dist_pref.integrations.liger import (
        FusedLinearCPOLoss,
        FusedLinearDPOLoss,
        FusedLinearKTOLoss,
        FusedLinearORPOLoss,
        FusedLinearSimPOLoss,
    )
    from dist_pref.integrations.own_loop import PreferenceLoss
    from dist_pref.logps import token_logps
    from dist_pref.losses.pairs import PairLogps
    from dist_pref.losses.registry import register_loss
    from dist_pref.parallel.sequence import gather_logps
    from dist_pref.parallel.wrappers import gather_parameters, redirect_forward
    from dist_pref.rounds.compare import compare
    from dist_pref.rounds.sample import sample
    from dist_pref.training.config import Config
    from dist_pref.training.evaluation import evaluate
    from dist_pref.training.rewards import RewardModel
    from dist_pref.training.train import train

__version__ = "0.3.0"
__all__ = [
    "Config",
    "FusedLinearCPOLoss",
    "FusedLinearDPOLoss",
    "FusedLinearKTOLoss",
    "FusedLinearORPOLoss",
    "FusedLinearSimPOLoss",
    "PairLogps",
    "PreferenceLoss",
    "RewardModel",
    "UsageError",
    "compare",
    "evaluate",
    "gather_logps",
    "gather_parameters",
    "redirect_forward",
    "register_loss",
    "sample",
    "token_logps",
    "train",
]

# Imported on first use, so that `--help` does not wait for torch, nor `token_logps` for transformers.
_MODULES = {
    **{name: "integrations.liger" for name in __all__ if name.startswith("FusedLinear")},
    "Config": "training.config",
    "PairLogps": "losses.pairs",
    "PreferenceLoss": "integrations.own_loop",
    "RewardModel": "training.rewards",
    "compare": "rounds.compare",
    "evaluate": "training.evaluation",
    "gather_logps": "parallel.sequence",
    "gather_parameters": "parallel.wrappers",
    "redirect_forward": "parallel.wrappers",
    "register_loss": "losses.formulas",  # so that the built-in losses claim their names first
    "sample": "rounds.sample",
    "token_logps": "logps",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"dist_pref.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
