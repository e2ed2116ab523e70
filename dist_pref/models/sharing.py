"""Decides whether a model may run the shared-prompt layout, by trying it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.data.records import Pair
from dist_pref.errors import UsageError
from dist_pref.models.attention import IMPLEMENTATION
from dist_pref.models.head import backbone_of
from dist_pref.models.slicing import Slice
from dist_pref.parallel.sequence import SequenceGroup

_PROBE_LENGTHS = ((6, 7, 3), (4, 5, 4))


def scored_hidden_states(backbone: nn.Module, batch: Slice) -> Tensor:
    """The hidden state that predicts each of `batch.targets`."""
    return batch.predictors(backbone(**batch.inputs, use_cache=False)[0])


def _by_answer(backbone: nn.Module, batch: Slice) -> Tensor:
    return torch.stack([batch.by_answer(column) for column in scored_hidden_states(backbone, batch).float().T], -1)


@torch.no_grad()
def why_no_sharing(model: PreTrainedModel, vocab_size: int) -> str | None:
    """None if the model gives the same hidden states with a shared prompt as with padding; else the reason."""
    generator = torch.Generator().manual_seed(0)
    pairs = [
        Pair(*(torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths))
        for lengths in _PROBE_LENGTHS
    ]
    backbone, shared = backbone_of(model), Slice(pairs, "shared_prompt", SequenceGroup(), model.device)
    expected = _by_answer(backbone, Slice(pairs, "padded", SequenceGroup(), model.device))
    first_pair_tokens = sum(_PROBE_LENGTHS[0])

    def poison_first_pair(module: nn.Module, ids: Tensor, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, torch.arange(first_pair_tokens, device=embeddings.device), torch.nan)

    try:
        with _sharing_attention(model):
            hidden = _by_answer(backbone, shared)
            # NaN shows a leak between pairs that would be lost in 16-bit rounding.
            with model.get_input_embeddings().register_forward_hook(poison_first_pair):
                second_pair = _by_answer(backbone, shared)[:, 1]
    except UsageError as error:
        return str(error)
    except Exception as error:  # the model's own code, on inputs that it was not written for
        return f"its forward fails on that layout ({type(error).__name__}: {error})"
    if second_pair.isnan().any():
        return "it mixes tokens outside attention"
    error_size = ((hidden - expected).norm() / expected.norm()).item()
    if not error_size < (1e-4 if model.dtype == torch.float32 else 0.1):
        return f"its hidden states differ by {error_size:.1e} in that layout"
    return None


@contextmanager
def _sharing_attention(model: PreTrainedModel) -> Iterator[None]:
    previous = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    if model.config._attn_implementation != IMPLEMENTATION:
        raise UsageError("its attention cannot be replaced")
    try:
        yield
    finally:
        model.set_attn_implementation(previous)
