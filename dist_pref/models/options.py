"""The keys that say which models run, and how."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from dist_pref.common.options import OneOrMore, Options
from dist_pref.errors import UsageError

if TYPE_CHECKING:
    from dist_pref.common.host_memory import Spiller


class ModelOptions(Options):
    """Model"""

    model_name_or_path: str = ""
    """The model to train or score: a folder or a hub name, of a whole model, a LoRA adapter or a checkpoint."""
    model_revision: str | None = None
    """Its branch, tag or commit on the hub."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    code_revision: str | None = None
    """The revision of that code, if the model takes it from another repository; `model_revision` if unset."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The dtype of the trained weights. With AdamW, one takes 16 bytes in `float32` and 10 in `bfloat16`."""
    keep_vision_tower: bool = False
    """Hold a vision-language model's towers on the GPU although the data is text. They are saved either way."""
    load_in_4bit: bool = False
    """Hold the frozen weights in 4 bits, through bitsandbytes. With LoRA, this is QLoRA."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit format."""
    use_bnb_nested_quant: bool = False
    """Quantise the quantisation's scales too."""
    layout: Literal["auto", "shared_prompt", "padded"] = "auto"
    """`shared_prompt` pads no sequence and runs each prompt once. `auto` takes it if a check at start-up passes."""
    router_aux_loss_coef: float | None = Field(default=None, ge=0)
    """The weight of the experts' balancing loss; the model's own if unset."""
    head_memory_gib: float = Field(default=2.5, ge=0)
    """What a trained head may keep for backward. Tokens beyond it are computed twice."""
    gradient_checkpointing: bool = True
    """Recompute each decoder layer in backward, to save memory."""
    layer_memory_gib: float | None = Field(default=None, ge=0)
    """What the last fused layers may keep, in place of being recomputed. If unset: what the GPU has room for.
    Setting it also turns CUDA graphs off."""
    activation_offloading: bool = False
    """Keep what checkpointing saves, each layer's input, in host memory."""
    mlp_tiles: int = Field(default=1, ge=1, le=64)
    """Run each MLP on this many parts of the tokens in turn, and recompute each part in backward."""
    host_memory_gib: float | None = Field(default=None, ge=0)
    """What a node may use for a model that it loads or saves, and for a checkpoint that it writes in the background.
    More goes through temporary files in `output_dir`. If unset: half of what is free."""
    disable_dropout: bool = True
    """Turn off every dropout, so that policy and reference start out equal."""

    def spiller(self) -> "Spiller":
        from dist_pref.common.host_memory import Spiller  # it imports torch

        return Spiller(self.host_memory_gib, getattr(self, "output_dir", "."))

    def check_has_model(self) -> None:
        """Only a caller in Python, who gives a loaded model, may leave the name out."""
        if not self.model_name_or_path:
            raise UsageError("model_name_or_path is required: set it in the config file or with --model_name_or_path.")

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        self.refuse_without("gradient_checkpointing", "activation_offloading", "layer_memory_gib")
        self.refuse_without("trust_remote_code", "code_revision")
        self.refuse_without("load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
        return self


class ReferenceOptions(Options):
    """Reference"""

    ref_model_name_or_path: str | None = None
    """The reference. If unset, the model as it is before training."""
    precompute_ref_log_probs: bool = False
    """Score the data with the reference once, before training, and then free it."""
    precompute_ref_batch_size: int | None = Field(default=None, ge=1)
    """Rows per process in that pass; as in training or evaluation if unset."""
    ref_cache_dir: str | None = None
    """Where those scores are kept for later runs; `ref_cache` in `output_dir` if unset."""
    sync_ref_model: bool = False
    """Move the reference towards the policy during training (TR-DPO)."""
    ref_model_mixup_alpha: float = Field(default=0.6, gt=0, le=1)
    """The policy's weight in each such move."""
    ref_model_sync_steps: int = Field(default=512, ge=1)
    """Steps between the moves."""

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        self.refuse_without("precompute_ref_log_probs", "precompute_ref_batch_size", "ref_cache_dir")
        self.refuse_without("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps")
        if self.sync_ref_model and self.precompute_ref_log_probs:
            raise UsageError("sync_ref_model changes the reference, so its scores cannot be precomputed; choose one.")
        return self


class LoraOptions(Options):
    """LoRA"""

    use_peft: bool = False
    """Train a new LoRA adapter. If `model_name_or_path` is an adapter, it is trained on, with or without this key."""
    lora_r: int = Field(default=16, ge=1)
    """The adapter's rank."""
    lora_alpha: int = Field(default=32, ge=1)
    """Its output is scaled by `lora_alpha / lora_r`."""
    lora_dropout: float = Field(default=0.05, ge=0, lt=1)
    """Applies only with `disable_dropout: false`."""
    lora_target_modules: OneOrMore[str] | None = None
    """Names of the layers to adapt, or `all-linear`, which leaves out the head; peft's choice if unset."""
    lora_target_parameters: OneOrMore[str] | None = None
    """Names of weights to adapt that are no layers, such as `experts.gate_up_proj` and `experts.down_proj`."""
    lora_modules_to_save: OneOrMore[str] | None = None
    """Names of modules, such as `lm_head`, of which a copy is trained in full and saved with the adapter."""
    lora_trainable_token_indices: OneOrMore[int] | None = None
    """Ids of tokens whose embeddings are trained and saved with the adapter. Those that the run adds always are."""
    lora_train_untrained_tokens: bool = True
    """Also train the embedding and the head for special tokens that are scored, but that the model has never learnt."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(lora_r)`."""
    use_dora: bool = False
    """Train each row's magnitude apart from its direction (DoRA)."""

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        self.refuse_without("use_peft", *LoraOptions.model_fields)
        return self
