"""Only rank 0 loads weights, so only it can give new tokens their rows, or find untrained ones."""

import pytest

import dist_pref
from tests import new_tokens, tiny
from tests.e2e.test_new_tokens import BOTH, FULL, LORA, UNTRAINED_ROWS, save_with_untrained_rows
from tests.launching import BACKENDS, SHARDED
from tests.parity import PLAIN_SGD, assert_equals_oracle


@pytest.fixture
def train(backend, tmp_path, two_ranks):
    def train(rows, **keys):
        keys = PLAIN_SGD | keys | {"backend": backend, "use_cpu": True, "per_device_train_batch_size": 2}
        keys |= {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", rows), "output_dir": str(tmp_path / "out")}
        first, _ = two_ranks["cpu"].run("train", **keys)
        assert "error" not in first, first["error"]
        return dist_pref.Config(**keys)

    return train


# Rank 0 grows the model before any backend sees it. Only the adapter's trainable rows are new to a backend.
@pytest.mark.parametrize(
    "backend, tied, lora",
    [*((name, True, {}) for name in ("fsdp", "zero2")), *((name, False, LORA) for name in BACKENDS)],
)
def test_new_tokens(tmp_path, train, tied, lora):
    base, template = new_tokens.save_base(tmp_path / "base", tied=tied, **FULL), new_tokens.save_template(tmp_path)
    config = train(new_tokens.ROWS, model_name_or_path=base, chat_template_path=template, **lora)
    new_tokens.assert_equals_grown_oracle(config, ranks=2, lora_trainable_token_indices=BOTH)


@pytest.mark.parametrize("backend", ["ddp", *SHARDED])
def test_untrained_tokens(tmp_path, train):
    base = save_with_untrained_rows(tmp_path / "base", "model.embed_tokens", "alike", tied=True)
    config = train(UNTRAINED_ROWS, model_name_or_path=base, **LORA)
    assert_equals_oracle(config.model_copy(update={"lora_trainable_token_indices": [1]}), UNTRAINED_ROWS, ranks=2)
