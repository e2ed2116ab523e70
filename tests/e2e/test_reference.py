"""Adapters and the reference's cache, in one process. Each backend's references are in test_backends."""

import shutil

import pytest
from peft import AutoPeftModelForCausalLM

import dist_pref
from tests import oracle, tiny
from tests.parity import DEVICES, assert_equals_oracle, assert_same_metrics, run

ROWS = tiny.random_rows(5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "keys",
    [
        {"use_peft": True, "learning_rate": 0.1},
        {"use_peft": True, "lora_target_modules": ["o_proj"], "lora_alpha": 64, "precompute_ref_log_probs": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=lambda keys: ",".join(keys),
)
def test_in_one_process(tmp_path, policy, keys, device):
    assert_equals_oracle(run(tmp_path, ROWS, device, **policy, **keys), ROWS, device)


def test_the_cache_is_reused_only_for_the_same_reference_data_and_arithmetic(tmp_path, model_pair, log):
    reference = shutil.copytree(model_pair()["ref_model_name_or_path"], tmp_path / "reference")
    base = model_pair() | {"ref_model_name_or_path": str(reference), "precompute_ref_log_probs": True}

    def is_reused(rows=ROWS, **keys):
        log.clear()
        config = run(tmp_path, rows, **base | keys, overwrite_output_dir=True)
        if not config.bf16 and config.max_length == "auto":
            assert_equals_oracle(config, rows)
        return "Read the reference's scores" in log.text

    assert not is_reused()
    assert is_reused(beta=0.3, per_device_train_batch_size=2, loss_type="ipo")
    (file,) = tmp_path.glob("out/ref_cache/*")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert not is_reused() and "is damaged" in log.text

    assert not is_reused(ld_alpha=0.5)
    assert not is_reused(bf16=True)
    assert not is_reused(max_length=14)
    assert not is_reused(ROWS[::-1])
    assert not is_reused([ROWS[0] | {"rejected_ids": [1]}, *ROWS[1:]])
    tiny.save_model(reference, drift=0.02)
    assert not is_reused()
    config = reference / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"gelu"'))
    assert not is_reused()


def test_a_saved_adapter_opens_in_peft_and_is_scored_against_its_base(tmp_path, policy):
    config = run(tmp_path, ROWS, **policy, use_peft=True, lora_target_modules="all-linear", dtype="bfloat16")
    assert all(
        p.any()
        for name, p in AutoPeftModelForCausalLM.from_pretrained(config.output_dir).named_parameters()
        if "lora_B" in name
    )
    keys = {"model_name_or_path": config.output_dir, "ref_model_name_or_path": config.model_name_or_path}
    scores = dist_pref.evaluate(dist_pref.Config(**keys, dataset_name=config.dataset_name, use_cpu=True))
    assert_same_metrics(scores, oracle.score(*map(oracle.load, keys.values()), ROWS)[1], prefix="eval_")


@pytest.mark.parametrize(
    "adapter, keys, message",
    [
        (None, {"use_peft": True, "lora_target_modules": ["nothing"]}, "lora_target_modules may be all-linear"),
        (None, {"use_peft": True, "lora_modules_to_save": ["nothing"]}, "has no such module"),
        (None, {"use_peft": True, "lora_trainable_token_indices": [999]}, "distinct ids from 0 to 270"),
        (None, {"load_in_4bit": True}, "set use_peft"),
        (None, {"use_peft": True, "sync_ref_model": True}, "cannot serve LoRA"),
        (None, {"lora_r": 4}, "lora_r has no effect without use_peft"),
        (None, {"use_peft": True, "lora_dropout": 0.1}, "while disable_dropout is on"),
        (None, {"sync_ref_model": True, "precompute_ref_log_probs": True}, "choose one"),
        ({"bias": "all"}, {}, "uses bias"),
        ({}, {"use_peft": True, "use_dora": True}, "use_dora is True, but the adapter has False"),
        ({}, {"use_peft": True, "lora_r": 8}, "lora_r is 8, but the adapter has 4"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, policy, adapter, keys, message):
    if adapter is not None:
        policy = {
            "model_name_or_path": tiny.save_adapter(tmp_path / "adapter", policy["model_name_or_path"], **adapter)
        }
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **policy, **keys)


def test_a_reference_of_another_shape_serves_but_cannot_be_synced(tmp_path, policy):
    keys = policy | {"ref_model_name_or_path": tiny.save_model(tmp_path / "other", "bloom")}
    with pytest.raises(dist_pref.UsageError, match="the policy's architecture"):
        run(tmp_path, ROWS, **keys, sync_ref_model=True)
    assert_equals_oracle(run(tmp_path, ROWS, **keys), ROWS)
