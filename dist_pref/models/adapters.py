"""LoRA through peft: a new adapter or a saved one, and the reference that shares the policy's base weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from dist_pref.errors import UsageError
from dist_pref.models.loading import ModelSource, check_complete
from dist_pref.models.options import LoraOptions

TRAINED, FROZEN_COPY = "default", "reference"


def new_adapter(options: LoraOptions, revision: str | None) -> LoraConfig:
    targets = options.lora_target_modules
    return LoraConfig(
        task_type="CAUSAL_LM",
        revision=revision,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        use_rslora=options.use_rslora,
    )


def check_adapter(adapter: PeftConfig, name: str) -> None:
    """Refuse what the fused head would bypass, or what changes weights that the reference shares."""
    if not isinstance(adapter, LoraConfig):
        raise UsageError(f"{name} is a {adapter.peft_type.value} adapter; only LoRA is supported.")
    extras = ("modules_to_save", "trainable_token_indices", "use_dora", "target_parameters", "alora_invocation_tokens")
    used = [key for key in extras if getattr(adapter, key, None)] + ["bias"] * (adapter.bias != "none")
    if adapter.init_lora_weights not in (True, False, "gaussian", "orthogonal", "eva"):
        used.append(f"init_lora_weights={adapter.init_lora_weights}")
    if used:
        raise UsageError(
            f"The adapter {name} uses {used[0]}, which is not supported; merge it into its base model first."
        )


def check_settings_agree(adapter: LoraConfig, options: LoraOptions) -> None:
    """A saved adapter brings its own settings."""
    for key, name in {
        "lora_r": "r",
        "lora_alpha": "lora_alpha",
        "lora_dropout": "lora_dropout",
        "use_rslora": "use_rslora",
    }.items():
        if options.is_changed(key) and getattr(options, key) != getattr(adapter, name):
            raise UsageError(
                f"{key} is {getattr(options, key)}, but the adapter has {getattr(adapter, name)}; remove it."
            )
    targets = options.lora_target_modules
    if targets not in (None, ["all-linear"]) and set(targets or ()) != set(adapter.target_modules):
        raise UsageError(f"lora_target_modules differs from the adapter's, {adapter.target_modules}; remove it.")


def attach(model: PreTrainedModel, adapter: LoraConfig, *, with_frozen_copy: bool) -> PeftModel:
    adapter = copy.deepcopy(adapter)
    adapter.inference_mode = False
    if Path(model.name_or_path).is_dir():  # so that the saved adapter finds its base from any working folder
        model.name_or_path = str(Path(model.name_or_path).absolute())
    adapter.base_model_name_or_path = None
    try:
        adapted = get_peft_model(model, adapter, TRAINED)
    except ValueError as error:
        raise UsageError(f"Cannot add LoRA: {error} Set lora_target_modules, for example to all-linear.") from error
    if with_frozen_copy:
        adapted.add_adapter(FROZEN_COPY, copy.deepcopy(adapter))
        adapted.set_adapter(TRAINED)  # and freeze the other
    for name, layer in adapted.named_modules():
        if isinstance(layer, BaseTunerLayer) and (
            type(layer) is not lora.Linear or layer is model.get_output_embeddings()
        ):
            raise UsageError(
                f"LoRA on {name.rpartition('.')[2]} is not supported; adapt linear layers other than the head."
            )
    return adapted


def load_weights(adapted: PeftModel, source: ModelSource) -> None:
    weights = source.adapter_weights()
    if others := [name for name in weights if ".lora_" not in name]:
        raise UsageError(
            f"The adapter {source.name} also holds {others[0]}, which is not supported; "
            "merge it into its base model first."
        )
    for name in adapted.peft_config:
        report = set_peft_model_state_dict(adapted, dict(weights), name)
        check_complete(source.name, [key for key in report.missing_keys if f".{name}." in key])


@contextmanager
def switched_to(model: nn.Module, adapter: str | None) -> Iterator[None]:
    """Run with another adapter, or none. peft's own switches flip `requires_grad`, which corrupts FSDP's gradients."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in layers:
        layer._active_adapter = [adapter] if adapter else []
    try:
        yield
    finally:
        for layer in layers:
            layer._active_adapter = [TRAINED]
