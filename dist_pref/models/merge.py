"""Merges a LoRA adapter into its base model, and proves that the result gives the adapter's logits."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref import private
from dist_pref.errors import UsageError
from dist_pref.host_memory import Spiller
from dist_pref.models import lora
from dist_pref.models.load import Recipe
from dist_pref.models.source import ModelSource

# Relative to the largest logit. Both sides are float32.
_TOLERANCE = 1e-3


@torch.no_grad()
def merged(source: ModelSource, spiller: Spiller) -> PreTrainedModel:
    """In float32, on the host: a sum in 16 or 4 bits would round a small update away."""
    model: Any = source.load(torch.device("cpu"))
    if source.is_quantised:
        with spiller.holding_new_weights():
            model = model.dequantize(torch.float32)
        private.forget_weight_conversions(model)
    adapted: Any = Recipe(source).assemble(model.float(), has_weights=True)[0]
    expected = _logits(model)
    _untie_if_adapted(model)
    # peft merges into most weights in place, and replaces those of experts.
    for weight in {weight for layer in lora.adapter_layers(model) for weight in layer.parameters()}:
        weight.data = spiller.hold_writable(weight.data)
    with spiller.holding_new_weights():
        model = adapted.merge_and_unload(safe_merge=True)
    if not (_logits(model) - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise UsageError(f"Merging {source.name} would change its logits; use it as an adapter.")
    return model


def _logits(model: PreTrainedModel) -> Tensor:
    ids = torch.arange(3, 19)[None]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, use_cache=False, **decoder).logits


def _untie_if_adapted(model: Any) -> None:
    """An update to the head alone, or to the embedding alone, must not reach the other."""
    slots = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    uses = Counter(id(weight) for *_, weight in slots)
    if not any(uses[id(weight)] > 1 for layer in lora.adapter_layers(model) for weight in layer.parameters()):
        return
    # The config can only untie all, so each name needs a tensor of its own.
    for module, name, weight in slots:
        if uses[id(weight)] > 1:
            setattr(module, name, nn.Parameter(weight.clone(), requires_grad=False))
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
