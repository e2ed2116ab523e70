"""Tokens' rows in a model's embedding and head: adds rows for new tokens, and finds rows that were never trained."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dist_pref.errors import UsageError

# A row this near to another counts as untrained. The unit is the rows' median distance from their mean. In
# SmolLM2-135M, chat markers that pretraining never saw are within 0.03, and a sample of ordinary tokens beyond 0.48.
_UNTRAINED_DISTANCE = 0.1
_ROWS_AT_A_TIME = 4096


@dataclass(frozen=True)
class TokenChanges:
    """What a run does to a model's tokens. Checkpoints store this as JSON, since an export cannot derive it."""

    # For each token that the model lacked: its id, and then the ids of the pieces into which its text used to split.
    new: list[list[int]] = field(default_factory=list)
    # Tokens at which generation is to stop, beside the model's own.
    stops: list[int] = field(default_factory=list)
    # Scored tokens that the model has never learnt, and that LoRA therefore trains. None until they are looked for.
    untrained: list[int] | None = None

    @property
    def new_ids(self) -> list[int]:
        return [token for token, *_ in self.new]


def token_tables(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules that have a row for each token, by name. Gemma 3n and 4 also have an embedding for each layer."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if module in tables or name.endswith(".embed_tokens_per_layer")
    }


def grow(model: PreTrainedModel, size: int) -> None:
    """The added rows are random until `initialise_new_rows` or an adapter replaces them."""
    torch.manual_seed(0)  # the model's fingerprint includes the random rows
    model.resize_token_embeddings(size, mean_resizing=False)


def check_can_take(model: PreTrainedModel, changes: TokenChanges, name: str) -> None:
    sizes = {len(table.get_parameter("weight")) for table in token_tables(model).values()}
    if len(sizes) > 1 and max(changes.new_ids) >= min(sizes):
        raise UsageError(
            f"The embedding and the head of {name} differ in size, so they cannot grow for the chat template's "
            "tokens. Use a template whose tokens the model has, or set add_template_tokens: false."
        )


@torch.no_grad()
def initialise_new_rows(model: PreTrainedModel, changes: TokenChanges) -> None:
    """Starts each new token's row as a weighted mean of the rows of the pieces that its text used to split into.

    The token then means about what its text did, and is no likelier than its pieces. Later pieces weigh more, or
    `<|turn>` and `<turn|>` would start out equal. Nothing is random, so a model and its reference get the same rows.
    """
    if not changes.new:
        return
    for parameter in {parameter for table in token_tables(model).values() for parameter in table.parameters()}:
        values = parameter.data.clone()  # another model may share the loaded tensor
        for token, *pieces in changes.new:
            weighted = sum(place * values[piece].double() for place, piece in enumerate(pieces, start=1))
            values[token] = weighted / sum(range(len(pieces) + 1))
        parameter.data = values


@torch.no_grad()
def untrained_among(model: PreTrainedModel, tokens: Collection[int]) -> list[int]:
    """Returns the tokens whose row in the embedding or the head is nearly zero, the mean row, or another token's row.

    Tokens that training never saw all get the same updates, so their rows end up alike. A frozen head can then never
    prefer one of them to the others.
    """
    ids, tables = sorted(tokens), (model.get_input_embeddings(), model.get_output_embeddings())
    weights = {table.weight for table in tables if table is not None} if ids else ()
    return sorted({token for weight in weights for token in _indistinct(weight, ids)})


def _indistinct(weight: Tensor, ids: list[int]) -> list[int]:
    blocks = weight.split(_ROWS_AT_A_TIME)  # so that there is never a float32 copy of the whole
    mean = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(weight)
    spread = torch.cat([(block.float() - mean).norm(dim=1) for block in blocks]).median()
    rows, others = weight[ids].float() - mean, [*blocks, mean[None], torch.zeros_like(mean[None])]
    distances = torch.cat([torch.cdist(rows, block.float() - mean) for block in others], 1)
    distances[range(len(ids)), ids] = torch.inf
    is_near = distances.amin(1) < _UNTRAINED_DISTANCE * spread
    return [token for token, near in zip(ids, is_near.tolist(), strict=True) if near]
