"""The same pairs, 4 to a step, give the oracle's run in groups of 2 and 4 and in 2 x 2, under every backend."""

import json
from types import SimpleNamespace

import pytest
import torch

import dist_pref
from tests import oracle, tiny
from tests.distributed.jobs import mesh, sliced_loop
from tests.launching import BACKENDS, ROOT, Ranks, Results
from tests.parity import (
    DEVICES,
    PLAIN_SGD,
    assert_as_close_as_unfused,
    assert_equals_oracle,
    assert_same_metrics,
    read_metrics,
)

# The last step is one pair of three tokens: a rank holds only padding, two score nothing, a second group has none.
ROWS = [*tiny.random_rows(8, longest=13), {"prompt_ids": [5], "chosen_ids": [0], "rejected_ids": [7]}]
ROWS[1] |= {"prompt_ids": list(range(60))}
LONG_ROWS = tiny.random_rows(8, longest=150)
GEMMA = {
    "kind": "gemma2",
    "sliding_window": 5,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 3.0,
    "tied": True,
}
EVERYTHING = {"activation_offloading": True, "mlp_tiles": 3, "max_tokens_per_batch": 90, "plan_steps": True}
CACHED = {"precompute_ref_log_probs": True}
# Name: (processes, group size, the run's keys, the model's).
RUNS = {
    f"{backend}-{ranks // 2}x2": (ranks, 2, {"backend": backend}, {})
    # The other runs below have the rest of the backends on four ranks, and groups of 4.
    for ranks, backends in {2: BACKENDS, 4: ["fsdp", "zero2", "zero3"]}.items()
    for backend in backends
} | {
    "windows-and-caps": (4, 4, {"backend": "fsdp2", "learning_rate": 0.1}, GEMMA),
    "group-across-hybrid-shards": (4, 4, {"backend": "fsdp2", "fsdp_shard_size": 2}, {}),
    "one-key-head": (2, 2, {"backend": "zero2"}, {"num_key_value_heads": 1}),
    "key-heads-that-do-not-divide": (
        2,
        2,
        {"backend": "ddp"},
        {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
    ),
    "lora-precomputed": (2, 2, {"backend": "zero3", "use_peft": True} | CACHED | EVERYTHING, {}),
    "coupled-precomputed": (4, 2, {"backend": "ddp", "loss_type": ["aot", "sft"]} | CACHED, {}),
    "everything-fsdp2": (4, 2, {"backend": "fsdp2"} | EVERYTHING, {}),
    "everything-zero3": (2, 2, {"backend": "zero3"} | EVERYTHING, {}),
}
IN_BF16 = {"ddp": {}, "fsdp2": {"kind": "mistral", "sliding_window": 70}, "zero3": {"num_key_value_heads": 1}}
REFUSED = {
    "three": (3, {}, "use one of: 1, 2, 4"),
    "few-heads": (4, {"num_attention_heads": 2}, "use one of: 1, 2."),
    "dynamic-rope": (
        2,
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}, "max_position_embeddings": 32},
        "RoPE changes past 32 tokens",
    ),
    "alibi": (2, {"kind": "bloom"}, "Sequence parallelism needs that layout"),
}


class Launch:
    def __init__(self, folder, ranks, device):
        self.folder, self.ranks, self.device, self.jobs = folder, ranks, device, {}
        zero3 = json.loads((ROOT / "ds_configs/zero3.json").read_text())
        zero3["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        (folder / "zero3.json").write_text(json.dumps(zero3))

    def add(self, name, size, function="train", rows=ROWS, **others):
        data, groups = tiny.write_rows(self.folder / f"{name}.jsonl", rows), max(1, self.ranks // size)
        per_device = max(1, 2 // groups)
        keys = {
            "per_device_train_batch_size": per_device,
            "gradient_accumulation_steps": 4 // (per_device * groups),
            "dataset_name": data,
            "eval_dataset_name": data,
            "output_dir": str(self.folder / name),
            "sequence_parallel_size": size,
            "use_cpu": self.device == "cpu",
            "ddp_timeout": 120,
        }
        if others.get("backend") == "zero3":
            keys["deepspeed"] = str(self.folder / "zero3.json")
        self.jobs[name] = function, PLAIN_SGD | keys | others

    def __getitem__(self, name):
        first = self.results[name][0]
        assert "error" not in first, first["error"]
        return SimpleNamespace(config=dist_pref.Config(**self.jobs[name][1]), **first)


def launch_with_runs(ranks, device, tmp_path_factory, model_pair):
    launch = Launch(tmp_path_factory.mktemp("sequence"), ranks, device)
    for name, (processes, size, keys, model) in RUNS.items():
        if processes == ranks:
            launch.add(name, size, **keys, **model_pair(**model))
    return launch


@pytest.fixture(scope="module", params=DEVICES)
def two(request, tmp_path_factory, model_pair, two_ranks):
    device = request.param
    launch = launch_with_runs(2, device, tmp_path_factory, model_pair)
    for backend, model in IN_BF16.items():
        keys = {"backend": backend, "bf16": True, "beta": 0.01, "learning_rate": 0.1, "mlp_tiles": 2}
        launch.add(f"bf16-{backend}", 2, rows=LONG_ROWS, **keys, **model_pair(**model))
    for (kind, (rows, keys)), backend in zip(tiny.KINDS_OF_DATA.items(), ("zero2", "fsdp2", "zero3"), strict=True):
        launch.add(kind, 2, rows=rows(9), backend=backend, **keys, **model_pair())
    # Whole fused layers, with a budget of about one.
    keys = {"backend": "fsdp2", "bf16": True, "beta": 0.01, "learning_rate": 0.1, "layer_memory_gib": 5e-4}
    launch.add("bf16-fused", 2, rows=LONG_ROWS, **keys, **model_pair())
    launch.results = Results(two_ranks[device], launch.jobs)
    return launch


@pytest.fixture(scope="module")
def four(tmp_path_factory, model_pair):
    launch = launch_with_runs(4, "cpu", tmp_path_factory, model_pair)
    launch.add("head-tokens", 4, "train_counting_head_tokens", backend="ddp", **model_pair())
    launch.add("check", 2, "check", backend="fsdp2", bf16=True, **model_pair())
    for name, (size, model, _) in REFUSED.items():
        launch.add(name, size, model_name_or_path=tiny.save_model(launch.folder / f"{name}-model", **model))
    launch.jobs["groups"] = f"{mesh.__name__}:groups", {"sequence_size": 2, "shards": 2, "timeout": 77}
    for averaged in (True, False):
        launch.jobs[f"gather-{averaged}"] = (
            f"{sliced_loop.__name__}:sliced_loop",
            {"device": "cpu", "averaged": averaged},
        )
    with Ranks(4) as ranks:
        launch.results = Results(ranks, launch.jobs)
        yield launch


def assert_run_and_evaluation_equal_the_oracle(launch, name):
    run = launch[name]
    config, groups = run.config, launch.ranks // run.config.sequence_parallel_size
    assert (f"Sequence parallelism: {groups} group" in run.log) == (config.sequence_parallel_size > 1)
    assert_equals_oracle(config, ROWS, launch.device, ranks=groups)
    models = oracle.load(config.output_dir), oracle.load(config.ref_model_name_or_path)
    _, want = oracle.score(*models, ROWS, loss_type=config.loss_type)
    assert_same_metrics(read_metrics(config.output_dir)[-1], want, prefix="eval_")


@pytest.mark.parametrize("name", [name for name in RUNS if RUNS[name][0] == 2])
def test_two_ranks(two, name):
    assert_run_and_evaluation_equal_the_oracle(two, name)


@pytest.mark.parametrize("kind", tiny.KINDS_OF_DATA)
def test_two_ranks_on_each_kind_of_data(two, kind):
    assert_equals_oracle(two[kind].config, tiny.KINDS_OF_DATA[kind][0](9), two.device)


@pytest.mark.parametrize("backend", [*IN_BF16, "fused"])
def test_two_ranks_in_bf16(two, backend):
    assert_as_close_as_unfused(two[f"bf16-{backend}"].config, LONG_ROWS, two.device, casts_weights=backend != "ddp")


@pytest.mark.parametrize("name", [name for name in RUNS if RUNS[name][0] == 4])
def test_four_ranks(four, name):
    assert_run_and_evaluation_equal_the_oracle(four, name)


def test_four_ranks_make_groups_of_neighbours_with_the_runs_timeout(four):
    for rank, groups in enumerate(four.results["groups"]):
        assert groups["sequence"] == groups["shard"] == [[0, 1] if rank < 2 else [2, 3], 77]
        assert groups["replicate"] == [[1, 3] if rank % 2 else [0, 2], 77]


def test_four_ranks_score_equal_parts(four):
    counts = torch.tensor([rank["head_tokens"] for rank in four.results["head-tokens"]])
    assert (counts.amax(0) - counts.amin(0)).max() <= 1 and counts.max() > 5


def test_four_ranks_pass_check_in_bf16(four):
    assert all(row[-1] for row in four["check"].rows)


@pytest.mark.parametrize("name", REFUSED)
def test_four_ranks_refuse_what_cannot_be_sliced(four, name):
    assert all(REFUSED[name][2] in rank["error"] for rank in four.results[name])


@pytest.mark.parametrize("averaged", [True, False])
def test_four_ranks_gather_logps_in_their_own_loop(four, averaged):
    want = sliced_loop.unsplit()
    for rank in four.results[f"gather-{averaged}"]:
        assert "error" not in rank, rank["error"]
        for name, values in want.items():
            torch.testing.assert_close(torch.tensor(rank[name]), values, msg=name)
