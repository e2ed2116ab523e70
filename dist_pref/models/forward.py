"""Runs a model's own forward on a batch, to its end or only as far as its head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.data.layout import IGNORED
from dist_pref.errors import UsageError
from dist_pref.models.attention import Row, running
from dist_pref.models.slicing import Slice
from dist_pref.parallel.redirect import replaced


class _ReachedHead(BaseException):
    """Not an Exception, so that no handler in the model's code takes it."""


def run_model(
    model: PreTrainedModel,
    batch: Slice,
    objections: list[str] | None = None,
    *,
    only_predictors: bool = False,
    **others: Any,
) -> Any:
    """With `only_predictors`, the outputs may hold only at the positions that `batch.predictors` picks."""
    inputs = {
        name: value.to(model.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in batch.inputs.items()
    }
    if "labels" in inputs:
        inputs = _encode_once(model, inputs)
    segments = batch.whole.segments
    needed = batch.needed_positions if segments and only_predictors else None
    with running(Row(segments, batch.sequence, objections, needed)) if segments else nullcontext():
        # `forward`, not the call: the hooks of the root are its wrapper's to run.
        return model.forward(**inputs, **others, use_cache=False)


def head_input(model: PreTrainedModel, batch: Slice, objections: list[str] | None = None, **others: Any) -> Tensor:
    """What the model hands its output layer, after any transform or scaling. The caller goes on to call that layer."""
    with _stopped_at_head(model) as reached:
        run_model(model, batch, objections, **others)
    if not reached:
        raise UsageError(f"{type(model).__name__} never called its output layer.")
    return reached.pop()


@contextmanager
def _stopped_at_head(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    head, reached = model.get_output_embeddings(), []

    def stop(hidden: Tensor, *_: Any, **__: Any) -> NoReturn:
        reached.append(hidden)
        raise _ReachedHead

    with ExitStack() as stack, suppress(_ReachedHead):
        # Replacing `_call_impl` skips a module's hooks. Those of modules that never return must not begin.
        stack.enter_context(replaced(head, "_call_impl", stop))
        for module in _between(model, head):
            stack.enter_context(replaced(module, "_call_impl", module.forward))
        yield reached


def _between(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    if head in model.children():
        return []
    path = next(name for name, module in model.named_modules() if module is head).split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]


def _encode_once(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """Given labels, a model would compute a loss of its own."""
    labels = inputs.pop("labels")
    if "decoder_input_ids" not in inputs:
        inputs["decoder_input_ids"] = _decoder_inputs(model, labels)
    if len(inputs["input_ids"]) == len(labels):
        return inputs
    ids, mask = inputs.pop("input_ids"), inputs["attention_mask"]
    encoded = model.get_encoder()(input_ids=ids, attention_mask=mask)
    encoded["last_hidden_state"] = encoded["last_hidden_state"].repeat(2, 1, 1)
    return inputs | {"encoder_outputs": encoded, "attention_mask": mask.repeat(2, 1)}


def _decoder_inputs(model: PreTrainedModel, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    return torch.cat([start, labels[:, :-1].masked_fill(labels[:, :-1] == IGNORED, 0)], 1)
