"""The keys that say which models run, and how."""

from typing import Literal

from pydantic import Field

from dist_pref.options import Options


class ModelOptions(Options):
    """Model"""

    model_name_or_path: str
    """The model to train or score: a folder or a hub name."""
    model_revision: str | None = None
    """Its branch, tag or commit on the hub."""
    ref_model_name_or_path: str | None = None
    """The reference. If unset, the model as it is before training."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the trained weights. `bfloat16` halves their memory, but rounds small updates away."""
    layout: Literal["auto", "shared_prompt", "padded"] = "auto"
    """`shared_prompt` runs no padding and each prompt once. `auto` takes it if the model passes a check at start-up."""
    head_memory_gib: float = Field(default=2.5, ge=0)
    """What a trained head may keep for backward. Tokens beyond it are computed twice."""
    gradient_checkpointing: bool = True
    """Recompute each decoder layer in backward, to save memory."""
    disable_dropout: bool = True
    """Turn off every dropout, so that policy and reference start out equal."""
