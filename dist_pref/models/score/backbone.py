"""Runs a model's own forward on a batch, to its end or only as far as its head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref import private
from dist_pref.data.batch.device_batch import DeviceBatch
from dist_pref.data.batch.layout import IGNORED, PROMPT_OF_ROW
from dist_pref.errors import UsageError


class _ReachedHead(BaseException):
    """Not an Exception, so that no handler in the model's code takes it."""


def run_model(model: PreTrainedModel, batch: DeviceBatch, **others: Any) -> Any:
    """A packed row must run within `scorer.arranged_for`."""
    inputs = {
        name: value.to(model.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in batch.inputs.items()
    }
    if "labels" in inputs:
        inputs = _encode_once(model, inputs)
    # Calling the model would run the root's hooks, which only its wrapper may do.
    return model.forward(**inputs, **others, use_cache=False)


def head_input(model: PreTrainedModel, head: nn.Module, batch: DeviceBatch, **others: Any) -> Tensor:
    """Runs the model until it calls `head`, and returns the states that it passes. The caller then calls `head`."""
    with _stopped_at_head(model, head) as reached:
        run_model(model, batch, **others)
    if not reached:
        raise UsageError(f"{type(model).__name__} never called its output layer.")
    return reached.pop()


@contextmanager
def _stopped_at_head(model: PreTrainedModel, head: nn.Module) -> Iterator[list[Tensor]]:
    reached: list[Tensor] = []

    def stop(hidden: Tensor, *_: Any, **__: Any) -> NoReturn:
        reached.append(hidden)
        raise _ReachedHead

    with ExitStack() as stack, suppress(_ReachedHead):
        # The modules on the way to the head never return. Their post-hooks cannot run, so their pre-hooks must not.
        stack.enter_context(private.called_without_hooks(head, stop))
        for module in _between(model, head):
            stack.enter_context(private.called_without_hooks(module, module.forward))
        yield reached


def _between(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    if head in model.children():
        return []
    path = next(name for name, module in model.named_modules() if module is head).split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]


def _encode_once(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """An encoder-decoder's inputs, with each prompt encoded once. `labels` go, or the model would compute a loss."""
    labels = inputs.pop("labels")
    if "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = _decoder_inputs(model, labels)
    if (prompts := inputs.pop(PROMPT_OF_ROW, None)) is None:
        return inputs
    ids, mask = inputs.pop("input_ids"), inputs["attention_mask"]
    encoded = model.get_encoder()(input_ids=ids, attention_mask=mask)
    encoded["last_hidden_state"] = encoded["last_hidden_state"].index_select(0, prompts)
    return inputs | {"encoder_outputs": encoded, "attention_mask": mask[prompts]}


def _decoder_inputs(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    return torch.cat([start, labels[:, :-1].masked_fill(labels[:, :-1] == IGNORED, 0)], 1)
