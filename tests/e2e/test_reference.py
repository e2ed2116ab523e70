"""Adapters and the reference's cache, in one process. Each backend's references are in test_backends."""

import shutil
import weakref

import pytest
from peft import AutoPeftModelForCausalLM

import dist_pref
from dist_pref.training.loop import Hook
from dist_pref.training.planning import Planning
from tests import oracle, tiny
from tests.families import models_of, rows_of
from tests.parity import DEVICES, assert_equals_oracle, assert_same_metrics, assert_same_run, run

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


class WatchReference(Hook):
    """Counts its forwards, and notes before each step whether its weights still exist."""

    def start(self, state):
        self.forwards, self.is_held, reference = [], [], state.models.reference.scorer
        self._weight = weakref.ref(reference.model.lm_head.weight) if reference else lambda: None
        if reference:
            reference.model.model.embed_tokens.register_forward_hook(lambda *_: self.forwards.append(1))

    def before_step(self, state, step):
        self.is_held.append(self._weight() is not None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["ranked", "kto"])
def test_a_fixed_reference_scores_each_row_once_and_is_freed(tmp_path, model_pair, kind, device):
    make_rows, keys = tiny.KINDS_OF_DATA[kind]
    rows, watch = make_rows(6), WatchReference()
    config = run(tmp_path, rows, device, [watch], **model_pair(), **keys, num_train_epochs=3)
    # KTO also scores each micro-batch's mismatched answers.
    assert len(watch.forwards) == (4 if kind == "kto" else 2) and watch.is_held[:2] == [True] * 2
    assert watch.is_held[2:] == [False] * 4
    assert_equals_oracle(config, rows * 3, device)


@pytest.mark.parametrize("step, forwards", [(1, 2 + 1), (3, 1), (5, 0)])
def test_a_checkpoint_carries_the_references_scores(tmp_path, model_pair, step, forwards):
    """An epoch has three steps. The evaluation, of one batch, first runs after the fourth."""
    keys = model_pair() | {"num_train_epochs": 3, "per_device_train_batch_size": 2, "train_sampling_strategy": "random"}
    keys |= {"eval_dataset_name": tiny.write_rows(tmp_path / "eval.jsonl", tiny.random_rows(3, seed=1))}
    keys |= {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 1, "bf16": True}
    unbroken, watch = run(tmp_path, ROWS, **keys), WatchReference()
    keys |= {"resume_from_checkpoint": f"{unbroken.output_dir}/checkpoint-{step}", "output_dir": str(tmp_path / "on")}
    assert_same_run(run(tmp_path, ROWS, hooks=[watch], **keys), unbroken)
    assert len(watch.forwards) == forwards and not watch.is_held[-1]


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


@pytest.mark.parametrize(
    "family, keys, advice",
    [("qwen3-moe", {"use_dora": True}, "stacked experts lack that option"), ("nemotron-h", {}, "name single layers")],
)
def test_all_linear_is_not_advised_where_it_is_the_cause(tmp_path, model_pair, family, keys, advice):
    model = models_of(model_pair, family)["model_name_or_path"]
    with pytest.raises(dist_pref.UsageError, match=advice):
        run(tmp_path, ROWS, model_name_or_path=model, use_peft=True, lora_target_modules="all-linear", **keys)


@pytest.mark.parametrize("is_precomputed, micro_batches", [(False, "5 micro-batches"), (True, "1 micro-batch ")])
def test_a_reference_of_another_family_stops_merging_only_while_it_is_held(
    tmp_path, policy, log, is_precomputed, micro_batches
):
    rows = rows_of(*[(9, 5, 7)] * 5)
    keys = policy | {"ref_model_name_or_path": tiny.save_model(tmp_path / "other", "mistral"), "plan_steps": True}
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5}
    assert_equals_oracle(run(tmp_path, rows, **keys, precompute_ref_log_probs=is_precomputed), rows)
    assert f"5 rows run in {micro_batches}" in log.text


@pytest.mark.parametrize("layers, is_alike", [(2, True), (3, False)])
def test_precomputing_gets_the_steps_micro_batches_if_the_shapes_are_alike(tmp_path, loaded, layers, is_alike):
    """In 16 bits, the first loss is ln 2 only then. The CPU's budget is fixed, so this plans for a GPU's memory."""
    policy, reference = (
        tiny.save_model(tmp_path / name, num_hidden_layers=count) for name, count in (("one", 2), ("other", layers))
    )
    keys = {"model_name_or_path": policy, "ref_model_name_or_path": reference, "precompute_ref_log_probs": True}
    run(tmp_path, ROWS, hooks=[loaded], **keys)
    arguments = loaded[0].inputs, loaded[0].spec, loaded[0].policy.backend, 3 * 2**29
    steps, alone = (Planning(*arguments, for_reference_alone=each)._costs_of_fused for each in (False, True))
    assert (steps._replace(capacity=steps.capacity[:3]) == alone._replace(capacity=alone.capacity[:3])) == is_alike


def test_a_reference_of_another_shape_serves_but_cannot_be_synced(tmp_path, policy):
    keys = policy | {"ref_model_name_or_path": tiny.save_model(tmp_path / "other", "bloom")}
    with pytest.raises(dist_pref.UsageError, match="the policy's architecture"):
        run(tmp_path, ROWS, **keys, sync_ref_model=True)
    assert_equals_oracle(run(tmp_path, ROWS, **keys), ROWS)


def test_scores_of_a_reference_that_was_rounded_to_nearest_are_not_read(tmp_path, policy, log, monkeypatch):
    """Rounding to nearest hid the update of a float32 result, which the policy now computes with."""
    keys = policy | {"bf16": True, "precompute_ref_log_probs": True, "ref_cache_dir": str(tmp_path / "cache")}
    with monkeypatch.context() as as_31dbc3b:
        as_31dbc3b.setattr("dist_pref.models.prepare._is_rounded", lambda *_: False)
        run(tmp_path, ROWS, **keys)
    for reads in (False, True):
        run(tmp_path, ROWS, **keys, overwrite_output_dir=True)
        assert ("Read the reference's scores" in log.text) == reads
