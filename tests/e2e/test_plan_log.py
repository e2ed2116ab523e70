"""The log's line about the step's plan names the limit that held."""

import pytest

from tests.families import models_of, rows_of
from tests.parity import run

CPU_LIMIT = "On the CPU, rows are merged up to 2,048 tokens"
UNPREDICTED = "Its memory cannot be predicted, so"
PADDED = {"layout": "padded"}


@pytest.mark.parametrize(
    "batch_size, keys, tokens, limit",
    [
        (1, {}, "1,080", CPU_LIMIT),
        (12, {}, "2,160", f"{CPU_LIMIT}. The recipe's own micro-batches may be larger"),
        (12, {"max_tokens_per_batch": 400}, "360", f"{CPU_LIMIT}. max_tokens_per_batch allows 400"),
        (1, PADDED, "240", f"{UNPREDICTED} no micro-batch is larger than the recipe's largest"),
        (1, PADDED | {"max_tokens_per_batch": 500}, "480", f"{UNPREDICTED} the limit is max_tokens_per_batch, 500"),
    ],
)
def test_the_line_names_the_limit(tmp_path, model_pair, log, batch_size, keys, tokens, limit):
    """A row has 180 tokens with its prompt once, and 240 with it twice."""
    recipe = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 12 // batch_size}
    run(tmp_path, rows_of(*[(60, 60, 60)] * 12), **models_of(model_pair, "llama"), **recipe, **keys, plan_steps=True)
    assert f"of up to {tokens} tokens a rank. {limit}.\n" in log.text
