"""The same pairs in groups of 4, and in two groups of 2, give the oracle's run under every backend."""

import json

import pytest

import dist_pref
from tests import oracle, tiny
from tests.launching import BACKENDS, ROOT, run_jobs
from tests.parity import PLAIN_SGD, assert_equals_oracle, assert_same_metrics, read_metrics

# The last step is one pair of three tokens: a rank holds only padding, two score nothing, a second group has none.
ROWS = [*tiny.random_rows(8, longest=13), {"prompt_ids": [5], "chosen_ids": [0], "rejected_ids": [7]}]
ROWS[1] |= {"prompt_ids": list(range(60))}
GEMMA = {
    "kind": "gemma2",
    "sliding_window": 5,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 3.0,
    "tied": True,
}
RUNS = {f"{backend}-{size}": (size, {"backend": backend}, {}) for backend in BACKENDS for size in (2, 4)} | {
    "windows-and-caps": (4, {"backend": "fsdp2", "learning_rate": 0.1}, GEMMA),
    "lora-precomputed": (4, {"backend": "zero3", "use_peft": True, "precompute_ref_log_probs": True}, {}),
    "coupled-precomputed": (2, {"backend": "ddp", "loss_type": ["aot", "sft"], "precompute_ref_log_probs": True}, {}),
}
REFUSED = {
    "three": (3, {}, "use one of: 1, 2, 4"),
    "few-heads": (4, {"num_attention_heads": 2}, "use one of: 1, 2."),
    "dynamic-rope": (
        2,
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
        "dynamic RoPE",
    ),
    "alibi": (2, {"kind": "bloom"}, "Sequence parallelism needs that layout"),
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory, model_pair):
    folder = tmp_path_factory.mktemp("sequence")
    data = tiny.write_rows(folder / "rows.jsonl", ROWS)
    zero3 = json.loads((ROOT / "ds_configs/zero3.json").read_text())
    zero3["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "zero3.json").write_text(json.dumps(zero3))

    def keys(name, size, **others):
        batch = {"per_device_train_batch_size": max(1, size // 2), "gradient_accumulation_steps": 2}
        paths = {"dataset_name": data, "eval_dataset_name": data, "output_dir": str(folder / name)}
        if others.get("backend") == "zero3":
            paths["deepspeed"] = str(folder / "zero3.json")
        return (
            PLAIN_SGD | batch | paths | {"sequence_parallel_size": size, "use_cpu": True, "ddp_timeout": 120} | others
        )

    jobs = {
        name: ("train", keys(name, size, **others, **model_pair(**model)))
        for name, (size, others, model) in RUNS.items()
    }
    jobs["check"] = ("check", keys("check", 2, backend="fsdp2", bf16=True, **model_pair()))
    for name, (size, model, _) in REFUSED.items():
        jobs[name] = ("train", keys(name, size, model_name_or_path=tiny.save_model(folder / f"{name}-model", **model)))
    return jobs, run_jobs(folder, jobs, ranks=4)


@pytest.mark.parametrize("name", RUNS)
def test_training_and_evaluation_equal_the_oracle(launch, name):
    config, first = dist_pref.Config(**launch[0][name][1]), launch[1][name][0]
    groups = 4 // config.sequence_parallel_size
    assert "error" not in first, first["error"]
    assert f"Sequence parallelism: {groups} groups" in first["log"]
    assert_equals_oracle(config, ROWS, ranks=groups)
    models = oracle.load(config.output_dir), oracle.load(config.ref_model_name_or_path)
    _, want = oracle.score(*models, ROWS, loss_type=config.loss_type)
    assert_same_metrics(read_metrics(config.output_dir)[-1], want, prefix="eval_")


def test_check_passes_in_bf16(launch):
    assert all(row[-1] for row in launch[1]["check"][0]["rows"])


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_sliced_is_refused(launch, name):
    assert all(REFUSED[name][2] in rank["error"] for rank in launch[1][name])
