"""LoRA through peft: a new adapter or a saved one, and the reference that shares the policy's base weights."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import AuxiliaryTrainingWrapper
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import PreTrainedModel

from dist_pref import private
from dist_pref.errors import UsageError
from dist_pref.models.options import LoraOptions
from dist_pref.models.reward import ADAPTER_TASK
from dist_pref.models.source import ModelSource, check_complete, trainable_tokens
from dist_pref.models.vocabulary import token_tables

TRAINED, FROZEN_COPY = "default", "reference"
# peft puts this before the name of each of the model's tensors.
PEFT_PREFIX = "base_model.model."
# peft adds all of these to the `modules_to_save` of a classifier's adapter, whichever of them the model has.
_CLASSIFIER_HEADS = {"score", "classifier", "pre_classifier"}
# Maps our config keys to those of `LoraConfig`.
_SETTINGS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_modules_to_save": "modules_to_save",
    "lora_trainable_token_indices": "trainable_token_indices",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def new_adapter(options: LoraOptions, revision: str | None, source: ModelSource) -> LoraConfig:
    targets, task = options.lora_target_modules, "SEQ_2_SEQ_LM" if source.config.is_encoder_decoder else "CAUSAL_LM"
    return LoraConfig(
        task_type=ADAPTER_TASK if source.options.is_reward else task,
        revision=revision,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        target_parameters=options.lora_target_parameters,
        **{name: getattr(options, key) for key, name in _SETTINGS.items()},
    )


def check_adapter(adapter: PeftConfig, name: str) -> None:
    """Refuses adapters that depend on a token's place in the row, or that change weights which the reference shares."""
    if not isinstance(adapter, LoraConfig):
        raise UsageError(f"{name} is a {adapter.peft_type.value} adapter; only LoRA is supported.")
    extras = ("alora_invocation_tokens", "layer_replication")
    used = [key for key in extras if getattr(adapter, key, None)]
    if adapter.bias != "none":
        used.append("bias")
    if adapter.init_lora_weights not in (True, False, "gaussian", "orthogonal", "eva"):
        used.append(f"init_lora_weights={adapter.init_lora_weights}")
    if used:
        raise UsageError(
            f"The adapter {name} uses {used[0]}, which is not supported; merge it into its base model first."
        )


def check_settings_agree(adapter: LoraConfig, options: LoraOptions) -> None:
    """A saved adapter has its own settings, so this refuses any LoRA key that contradicts them."""
    for key, name in _SETTINGS.items():
        given, own = getattr(options, key), getattr(adapter, name)
        if name == "trainable_token_indices" and set(given or ()) <= trainable_tokens(adapter):
            continue  # the run that trained the adapter may have added more tokens
        if name == "modules_to_save" and adapter.task_type == ADAPTER_TASK:
            given, own = (sorted(set(each or ()) - _CLASSIFIER_HEADS) for each in (given, own))
        if options.is_given(key) and given != own:
            raise UsageError(f"{key} is {given}, but the adapter has {own}; remove it.")
    modules, own_modules = set(options.lora_target_modules or ()), set(adapter.target_modules or ())
    weights, own_weights = set(options.lora_target_parameters or ()), set(adapter.target_parameters or ())
    # peft moves experts' layers from `target_modules` to `target_parameters`, so a saved list may be shorter.
    if (
        modules
        and modules != {"all-linear"}
        and not (modules >= own_modules if own_weights else modules == own_modules)
    ):
        raise UsageError(f"lora_target_modules differs from the adapter's, {adapter.target_modules}; remove it.")
    if weights and not (weights <= own_weights if modules else weights == own_weights):
        raise UsageError(f"lora_target_parameters differs from the adapter's, {adapter.target_parameters}; remove it.")


def can_take_tokens(source: ModelSource) -> bool:
    """False for a saved adapter that already holds rows of the embedding or the head, since we never extend those."""
    return not (source.saved_embedding_rows or trainable_tokens(source.adapter))


def with_trained_tokens(adapter: LoraConfig, model: PreTrainedModel, source: ModelSource) -> LoraConfig:
    """Returns the adapter's config, extended to train and save the rows of the source's new and untrained tokens."""
    new, tables = source.tokens.new_ids, token_tables(model)
    if not (ids := sorted({*new, *(source.tokens.untrained or ())})):
        return adapter
    adapter, names = copy.deepcopy(adapter), {table: name for name, table in tables.items()}
    embedding, head = names[model.get_input_embeddings()], names.get(model.get_output_embeddings(), "")
    is_tied = bool(head) and getattr(model.config, "tie_word_embeddings", False)
    adapted = {name for name in tables if adapter.target_modules and check_target_module_exists(adapter, name)}
    copied = {name for name in tables if name.endswith(tuple(adapter.modules_to_save or ()))}
    if new:
        # peft cannot save single rows of a bias, nor of an embedding whose tied head it has copied. Save those whole.
        whole = {name for name, table in tables.items() if getattr(table, "bias", None) is not None}
        whole |= {embedding} if is_tied and head in copied | whole else set()
        _check_can_hold_new_tokens(source, adapted, whole)
        adapter.modules_to_save = [*(adapter.modules_to_save or ()), *sorted(whole - copied)] or None
        copied |= whole

    rows = {name: ids for name in tables if name not in adapted | copied}
    if is_tied and (embedding in rows or adapter.ensure_weight_tying) and not rows.pop(head, None):
        rows.pop(embedding, None)  # peft gives a tied head the embedding's rows, which fails if the head is adapted
    if own := adapter.trainable_token_indices:
        rows[embedding] = sorted({*own, *rows.get(embedding, ())})
    adapter.trainable_token_indices = rows or None
    return adapter


def _check_can_hold_new_tokens(source: ModelSource, adapted: set[str], whole: set[str]) -> None:
    """LoRA is on the modules in `adapted`, and those in `whole` must be saved in full."""
    if source.adapter and (adapted or whole or not can_take_tokens(source)):
        raise UsageError(
            f"The adapter {source.name} cannot take the chat template's new tokens. Merge it first, with "
            "`dist-pref export --merge_adapter`, or set add_template_tokens: false."
        )
    if adapted:
        raise UsageError(
            f"LoRA on {min(adapted)} cannot hold the chat template's new tokens; move it from lora_target_modules to "
            "lora_modules_to_save, or leave it out."
        )


def attach(model: PreTrainedModel, adapter: LoraConfig, *, with_frozen_copy: bool) -> PeftModel:
    adapter = copy.deepcopy(adapter)
    adapter.inference_mode = False
    if os.path.isdir(model.name_or_path):  # so that the saved adapter finds its base from any working folder
        model.name_or_path = str(Path(model.name_or_path).absolute())
    is_new, adapter.base_model_name_or_path = not adapter.base_model_name_or_path, None
    names = [f".{name}" for name, _ in model.named_parameters()]
    for wanted in adapter.target_parameters or () if is_new else ():
        if not any(name.endswith(f".{wanted}") for name in names):
            raise UsageError(f"lora_target_parameters names {wanted}, but the model has no such weight.")
    is_all_linear = adapter.target_modules == "all-linear"  # peft replaces this with the layers' names
    try:
        adapted = get_peft_model(model, adapter, TRAINED)
    except (ValueError, TypeError, IndexError) as error:
        targets = "name single layers, such as q_proj" if is_all_linear else "be all-linear"
        fix = f"Check the lora_ keys; lora_target_modules may {targets}."
        if "ParamWrapper" in str(error):  # peft's class for an adapter on stacked experts
            fix = "Adapters on stacked experts lack that option; remove it, or adapt only layers such as q_proj."
        raise UsageError(f"Cannot add LoRA: {error} {fix}") from error
    saved = [name for name, module in adapted.named_modules() if isinstance(module, AuxiliaryTrainingWrapper)]
    for wanted in adapter.modules_to_save or ():
        is_pefts = adapter.task_type == ADAPTER_TASK and wanted in _CLASSIFIER_HEADS
        if not is_pefts and not any(name.endswith(wanted) for name in saved):
            raise UsageError(f"The adapter's modules_to_save names {wanted}, but the model has no such module.")
    if is_new and adapter.use_dora and model.dtype != torch.float32:
        _start_magnitudes_in_float32(adapted)
    if with_frozen_copy:
        adapted.add_adapter(FROZEN_COPY, copy.deepcopy(adapter))
        adapted.set_adapter(TRAINED)  # this also freezes the copy
    return adapted


def _start_magnitudes_in_float32(adapted: PeftModel) -> None:
    """peft rounds a new DoRA adapter's magnitudes to the model's dtype, which would rescale rows by up to 0.4%."""
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and isinstance(base := layer.get_base_layer(), nn.Linear):
            magnitude = layer.lora_magnitude_vector[TRAINED].weight.detach()
            if not magnitude.is_meta:
                # A new adapter adds something only if it starts at random, as in `dist-pref check`.
                weight = dequantize_module_weight(base).float() + layer.get_delta_weight(TRAINED)
                magnitude.copy_(torch.linalg.vector_norm(weight.detach(), dim=1))


def load_weights(adapted: PeftModel, source: ModelSource) -> list[str]:
    """Loads the saved adapter. Returns the names of base tensors that it replaces, such as resized embeddings."""
    weights = source.adapter_weights()
    for name, layer in adapted.named_modules():
        if not isinstance(layer, TrainableTokensLayer):
            continue
        rows = f"{name}.trainable_tokens_delta"
        if layer.tied_adapter:  # with a resized embedding peft saves these rows twice, and reads only the embedding's
            weights.pop(rows, None)
        elif not trainable_tokens(source.adapter):  # this run is the first to train them
            weights[rows] = layer.trainable_tokens_delta[TRAINED].detach()
    for name in adapted.peft_config:
        try:
            report = set_peft_model_state_dict(adapted, dict(weights), name)
        except (KeyError, RuntimeError) as error:
            raise UsageError(f"The adapter {source.name} does not fit its base model: {error}") from error
        distinct = dict(adapted.named_parameters())  # a tied tensor is stored once
        check_complete(source.name, [key for key in report.missing_keys if name in key.split(".") and key in distinct])
        # peft writes a saved embedding a second time, under a name that it never reads.
        if strays := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
            raise UsageError(f"The adapter {source.name} holds {strays[0]}, which its base model lacks.")
    return [
        name
        for name in adapted.state_dict()
        if name not in report.missing_keys and not {TRAINED, FROZEN_COPY} & set(name.split("."))
    ]


def adapter_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]


@contextmanager
def switched_to(layers: list[Any], adapter: str | None) -> Iterator[None]:
    """Within this context, `layers` from `adapter_layers` use another adapter, or none."""
    previous = [private.swap_active_adapter(layer, [adapter] if adapter else []) for layer in layers]
    try:
        yield
    finally:
        for layer, active in zip(layers, previous, strict=True):
            private.swap_active_adapter(layer, active)
