"""Calls a model's own `generate`, with our settings alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from dist_pref.errors import UsageError
from dist_pref.kernels.attention.sdpa import sdpa_without_cudnn
from dist_pref.models.reward import is_classifier
from dist_pref.parallel.wrappers import replaced


def padded_prompts(
    prompts: Sequence[list[int]], model: Any, stops: list[int], device: torch.device
) -> dict[str, Tensor]:
    """A causal model continues each row's end, so its prompts are padded on the left."""
    width, is_seq2seq = max(map(len, prompts)), model.config.is_encoder_decoder
    ids = torch.full((len(prompts), width), (stops or [0])[0])
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        own = slice(len(prompt)) if is_seq2seq else slice(width - len(prompt), width)
        ids[row, own], mask[row, own] = torch.tensor(prompt), 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def generate(
    model: Any,
    inputs: dict[str, Tensor],
    stops: list[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    *,
    is_synced: bool = False,
) -> list[list[int]]:
    """Returns each answer's tokens, with its stop token if it has reached one. Temperature 0 is greedy decoding.

    The model's generation config is left out, since its `top_k` or `repetition_penalty` would change what is sampled.
    """
    if is_classifier(model):
        raise UsageError("A reward model cannot generate; remove the callback that asks it to, or task: reward.")
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=temperature > 0,
        use_cache=True,
        eos_token_id=stops or None,
        pad_token_id=(stops or [0])[0],
        decoder_start_token_id=model.generation_config.decoder_start_token_id,
        **sampling,
    )
    with replaced(model, "generation_config", settings), sdpa_without_cudnn():  # each token brings a new shape
        sequences = model.generate(**inputs, synced_gpus=is_synced)
    answers = sequences[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
    return [ids[: next((end for end, token in enumerate(ids, 1) if token in stops), None)] for ids in answers]
