"""Every backend, on two ranks under torchrun, against the oracle. Tests share the runs that they name."""

import functools
import json
import math
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import dist_pref
from tests import oracle, tiny
from tests.launching import BACKENDS, ROOT, SHARDED, Results
from tests.parity import (
    PLAIN_SGD,
    assert_as_close_as_unfused,
    assert_equals_oracle,
    assert_same_metrics,
    assert_same_run,
    read_metrics,
    run_oracle,
    starting_model,
    update_errors,
)

# Three steps of 8 pairs. The last has a micro-batch of 4 and one of 1, in which the second rank has nothing.
ROWS = tiny.random_rows(21)
LONG_ROWS = tiny.random_rows(21, longest=40)
COLLECTIVES = "tests.distributed.jobs.collectives"
HEAD_SIZE, MLP_MATRIX_SIZE = tiny.VOCAB * 64, 96 * 64
LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "v_proj", "down_proj"]}
OTHER, ADAPTER = {"ref_model_name_or_path": "other"}, {"model_name_or_path": "adapter"}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}
CACHED = {"precompute_ref_log_probs": True}
REFERENCES = {
    "full-copy": ({}, "copy of"),
    "full-other": (OTHER, "reference."),
    "full-synced": (OTHER | SYNC, "moved towards the policy"),
    "full-precomputed": (OTHER | CACHED, "Precomputed"),
    "lora-off": (LORA, "its adapter off"),
    "lora-other": (LORA | OTHER, "reference."),
    "lora-continued": (ADAPTER, "a frozen copy of its adapter"),
    "lora-precomputed": (ADAPTER | CACHED, "Precomputed"),
}
BUDGET = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_tokens_per_batch": 36}
BUDGET["plan_steps"] = True
LONG_CONTEXT = {"activation_offloading": True, "mlp_tiles": 4}
VARIANTS = {
    "coupled": OTHER | {"loss_type": ["aot", "kto_pair", "sft"]},
    "budget-bias-clipped": OTHER | BUDGET | {"kind": "phi", "max_grad_norm": 0.5, "gradient_checkpointing": False},
    "four-micro-batches": OTHER
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "layout": "padded"},
    # One micro-batch by the batch keys, and up to three by the budget.
    "token-budget": OTHER | BUDGET,
    "token-budget-precomputed": OTHER | BUDGET | CACHED | {"layout": "padded", "max_tokens_per_batch": 90},
    "long-context": OTHER | LONG_CONTEXT,
    "long-context-lora": ADAPTER | LONG_CONTEXT,
}
OFFLOADS = {"fsdp2": ["all"], "zero1": ["optimizer"], "zero2": ["optimizer"], "zero3": ["optimizer", "all"]}
ADAM = {
    "optim": "adamw",
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "train_sampling_strategy": "random",
    "max_steps": 6,
    "logging_steps": 2,
    "save_strategy": "steps",
    "save_steps": 3,
}
# So large an epsilon keeps Adam from hiding the gradient's scale.
CLIPPED_ADAM = {"optim": "adamw", "adam_epsilon": 0.1, "max_grad_norm": 0.5, "learning_rate": 0.1}
RESUMES = {
    "live": {"bf16": True},
    "synced": SYNC | {"ref_model_sync_steps": 2, "bf16": True},
    "cached": CACHED,
    "lora": LORA,
}
SIXTEEN_BIT = {
    "bf16": OTHER | {"bf16": True},
    "bf16-lora": ADAPTER | {"bf16": True},
    "fp16": OTHER | {"fp16": True},
}


class Launch:
    """The jobs of one backend. Each runs when it is first asked for."""

    def __init__(self, folder, backend, device, model_pair, ranks):
        self.folder, self.backend, self.device, self.model_pair = folder, backend, device, model_pair
        self.jobs = {}
        self.results = Results(ranks, self.jobs)
        self.data = tiny.write_rows(folder / "rows.jsonl", ROWS)

    def add(self, name, keys, function="train", kind="llama", tied=False):
        models = self.model_pair(keys.get("kind", kind), tied=tied)
        paths = {"other": models["ref_model_name_or_path"], "adapter": self.folder / f"adapter-{tied}"}
        if "adapter" in keys.values() and not paths["adapter"].exists():
            tiny.save_adapter(paths["adapter"], models["model_name_or_path"])
        keys = {
            key: str(paths[value]) if value in list(paths) else value for key, value in keys.items() if key != "kind"
        }
        defaults = PLAIN_SGD | {
            "model_name_or_path": models["model_name_or_path"],
            "dataset_name": self.data,
            "output_dir": str(self.folder / name),
            "backend": self.backend,
            "use_cpu": self.device == "cpu",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "ddp_timeout": 120,
        }
        if self.backend == "zero3":
            defaults["deepspeed"] = self.partition_everything(keys.get("cpu_offload"))
        self.jobs[name] = (function, defaults | keys)

    def partition_everything(self, offload):
        """A tiny model would stay below ZeRO-3's persistence threshold."""
        name = f"zero3_offload_{offload}.json" if offload not in (None, "none") else "zero3.json"
        values = json.loads((ROOT / "ds_configs" / name).read_text())
        values["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        (self.folder / name).write_text(json.dumps(values))
        return str(self.folder / name)

    def __getitem__(self, name):
        ranks = self.results[name]
        assert "error" not in ranks[0], ranks[0]["error"]
        return SimpleNamespace(config=dist_pref.Config(**self.jobs[name][1]), ranks=ranks, log=ranks[0]["log"])


def under(backends=BACKENDS, cpu=(None,), gpu=()):
    """Runs a test under each backend, for each `name` on the CPU and on the GPU. A dict gives each backend its own."""
    cases = [
        pytest.param(backend, device, *[name] * (name is not None), marks=[pytest.mark.gpu] * (device == "cuda"))
        for backend in backends
        for device, names in {"cpu": cpu, "cuda": gpu}.items()
        for name in names
        if not isinstance(backends, dict) or name in backends[backend]
    ]
    return pytest.mark.parametrize(["backend", "device", "name"][: len(cases[0].values)], cases)


def only(*cases):
    """For `under`: from (backends, names) cases, the names of each backend."""
    return {
        backend: [name for backends, names in cases if backend in backends for name in names] for backend in BACKENDS
    }


# One of each family. It serves where a feature meets only code that a family shares.
FAMILIES = ["ddp", "fsdp2", "zero2", "zero3"]


def with_jobs(launch):
    folder, model_pair = launch.folder, launch.model_pair
    for name, (keys, _) in REFERENCES.items():
        is_counted = name in ("full-other", "full-precomputed", "lora-off")
        launch.add(f"{name}-untied", keys, "train_counting_weights" if is_counted else "train")
        launch.add(f"{name}-tied", keys, tied=True)
    for name, keys in VARIANTS.items():
        launch.add(name, keys)
    for name, (rows, keys) in tiny.KINDS_OF_DATA.items():
        launch.add(name, OTHER | keys | {"dataset_name": tiny.write_rows(folder / f"{name}.jsonl", rows(13))})
    discounted = {"loss_type": ["aot", "sigmoid"], "ld_alpha": 0.3, "dataset_name": str(folder / "ranked.jsonl")}
    launch.add("coupled-discounted", OTHER | discounted)
    launch.add("one-chunk", OTHER, f"{COLLECTIVES}:train_listing_collectives")
    launch.add("many-chunks", OTHER | {"head_memory_gib": 1.2e-6}, f"{COLLECTIVES}:train_listing_collectives")
    # Its last step has one micro-batch.
    short = {"dataset_name": tiny.write_rows(folder / "short.jsonl", ROWS[:19])}
    for offload in OFFLOADS.get(launch.backend, ()):
        launch.add(f"offload-{offload}", OTHER | SYNC | short | {"cpu_offload": offload, "save_strategy": "epoch"})
        launch.add(f"offload-{offload}-budget", OTHER | BUDGET | short | {"cpu_offload": offload})

    long = {"dataset_name": tiny.write_rows(folder / "long.jsonl", LONG_ROWS)}
    for name, keys in SIXTEEN_BIT.items():
        launch.add(name, keys | long | {"beta": 0.01, "learning_rate": 0.3})
        launch.add(f"check-{name}", keys | long, "check")
    launch.add("check", OTHER, "check")
    launch.add("auto", {"backend": "auto", "max_steps": 1})
    launch.add("check-lora", LORA, "check", tied=True)
    launch.add("overflow", OTHER | {"fp16": True, "beta": 5, "max_steps": 12, "learning_rate": 1e-4})
    noisy = {
        "model_name_or_path": tiny.save_model(folder / "noisy", attention_dropout=0.1),
        "bf16": True,
        "max_steps": 1,
    }
    launch.add("equal-live", noisy)
    launch.add("equal-cached", noisy | CACHED)

    for name, keys in RESUMES.items():
        launch.add(f"unbroken-{name}", ADAM | keys)
        launch.add(
            f"resumed-{name}", ADAM | keys | {"resume_from_checkpoint": str(folder / f"unbroken-{name}/checkpoint-3")}
        )

    stream = {"streaming": True, "streaming_buffer_size": 16, "num_train_epochs": 3}
    launch.add("streamed", OTHER | stream | {"max_steps": 3})
    launch.add("unbroken-streamed", ADAM | stream | {"save_steps": 4})
    checkpoint = str(folder / "unbroken-streamed/checkpoint-4")
    launch.add("resumed-streamed", ADAM | stream | {"resume_from_checkpoint": checkpoint})

    full = ADAM | RESUMES["live"] | {"output_dir": str(folder / "full-disk"), "resume_from_checkpoint": True}
    launch.add("full-disk", full, "train_on_a_small_disk")
    launch.add("room-again", full)
    launch.add("nan", OTHER, "train_with_a_nan")
    launch.add("nan-adam", OTHER | CLIPPED_ADAM, "train_with_a_nan")
    for offload in ("none", *OFFLOADS.get(launch.backend, ())):
        keys = SIXTEEN_BIT["bf16"] | long | {"beta": 0.01, "learning_rate": 0.3, "cpu_offload": offload}
        launch.add(f"nan-bf16-{offload}", keys, "train_with_a_nan")
    if launch.backend in SHARDED:
        for tied in (False, True):
            launch.add(
                f"gathers-{tied}", OTHER | {"head_memory_gib": 1.2e-6}, f"{COLLECTIVES}:count_gathers", tied=tied
            )
    launch.add("new-data", {"dataset_name": tiny.write_rows(folder / "new.jsonl", ROWS[:2])})

    slow = {"bf16": True, "learning_rate": 1e-4, "max_steps": 1, "save_steps": 1}
    launch.add("slow-sync", ADAM | SYNC | slow | {"cpu_offload": OFFLOADS.get(launch.backend, ["none"])[-1]})

    few = {"dataset_name": tiny.write_rows(folder / "five.jsonl", ROWS[:5]), "gradient_accumulation_steps": 1}
    mid_run = {"eval_dataset_name": tiny.write_rows(folder / "one.jsonl", ROWS[5:6]), "eval_steps": 1}
    launch.add("mid-run", OTHER | few | mid_run | {"save_strategy": "steps", "save_steps": 1})
    launch.add("eval", OTHER | {"per_device_eval_batch_size": 2}, "evaluate")

    tiny.write_rows(folder / "rank0.jsonl", ROWS)
    tiny.write_rows(folder / "rank1.jsonl", [ROWS[0], ROWS[1] | {"chosen_ids": None}])
    launch.add("bad-row", {"dataset_name": str(folder / "rank{rank}.jsonl")})
    damaged = shutil.copytree(model_pair()["model_name_or_path"], folder / "damaged") / "model.safetensors"
    save_file(
        {name: tensor.clone() for name, tensor in load_file(damaged).items() if name != "model.norm.weight"}, damaged
    )
    launch.add("missing-tensor", {"model_name_or_path": str(damaged.parent)})

    return launch


@pytest.fixture(scope="module")
def launches(tmp_path_factory, model_pair, two_ranks):
    @functools.cache
    def make(backend, device):
        return with_jobs(Launch(tmp_path_factory.mktemp(backend), backend, device, model_pair, two_ranks[device]))

    return make


@pytest.fixture
def launch(launches, backend, device):
    return launches(backend, device)


@under(
    only(
        (BACKENDS, ["full-other-untied", "full-precomputed-untied", "lora-off-untied", "full-synced-tied"]),
        (SHARDED, ["lora-off-tied", "lora-continued-untied"]),
        (["fsdp2", "zero3"], ["full-copy-tied", "lora-precomputed-untied"]),
        (["zero2"], ["lora-other-untied"]),
    ),
    cpu=[f"{name}-{head}" for name in REFERENCES for head in ("untied", "tied")],
    gpu=["full-other-untied", "lora-off-untied"],
)
def test_reference(launch, name):
    run = launch[name]
    assert (
        f"Backend: {launch.backend}, 2 x {launch.device}" in run.log
        and REFERENCES[name.rpartition("-")[0]][1] in run.log
    )
    assert f"Head: fused, in {'Triton' if launch.device == 'cuda' else 'plain torch'}" in run.log
    assert_equals_oracle(run.config, ROWS, launch.device, ranks=2)


# Only KTO adds forwards and collectives of its own. test_sequence_parallel.py has each kind under one more backend.
@under(
    only((FAMILIES, ["kto"]), (["fsdp", "zero1"], ["ranked"]), (["ddp", "zero3"], ["masks"])),
    cpu=tiny.KINDS_OF_DATA,
    gpu=tiny.KINDS_OF_DATA,
)
def test_kind_of_data(launch, name):
    assert_equals_oracle(launch[name].config, tiny.KINDS_OF_DATA[name][0](13), launch.device, ranks=2)


@under(only((["ddp"], ["coupled-discounted"])), cpu=["coupled-discounted"])
def test_ranks_gather_the_discounted_pairs_of_lists(launch, name):
    assert_equals_oracle(launch[name].config, tiny.ranked_rows(13), launch.device, ranks=2)


@under(
    only(
        (BACKENDS, ["budget-bias-clipped"]),
        (["ddp", "fsdp"], ["token-budget"]),
        (FAMILIES, ["long-context"]),
        (["fsdp", "zero1"], ["four-micro-batches"]),
        (["ddp"], ["coupled"]),
        (["fsdp", "zero3"], ["long-context-lora"]),
        (["fsdp2"], ["token-budget-precomputed"]),
    ),
    cpu=VARIANTS,
    gpu=["long-context"],
)
def test_variant(launch, name):
    assert_equals_oracle(launch[name].config, ROWS, launch.device, ranks=2)


@under(
    OFFLOADS | {"zero2": ["optimizer", "optimizer-budget"], "zero3": ["optimizer", "all", "all-budget"]},
    cpu=["optimizer", "all", "optimizer-budget", "all-budget"],
    gpu=["optimizer", "all"],
)
def test_offload(launch, name):
    assert_equals_oracle(launch[f"offload-{name}"].config, ROWS[:19], launch.device, ranks=2)


@under(["ddp"], gpu=[None])
def test_auto_does_not_shard_a_small_model(launch):
    assert "Backend: ddp" in launch["auto"].log


@under()
def test_the_heads_really_are_sharded(launch):
    for name in ("policy_head", "reference_head"):
        sizes = [rank[name] for rank in launch["full-other-untied"].ranks]
        if launch.backend in SHARDED:
            assert HEAD_SIZE <= sum(sizes) < 1.01 * HEAD_SIZE
        else:
            assert sizes == [HEAD_SIZE] * 2


@under()
def test_only_rank_0_ever_holds_a_sharded_model_whole(launch):
    first, second = launch["full-other-untied"].ranks
    assert first["read_weights"] and not second["read_weights"]
    if launch.backend in SHARDED:
        largest_unit = 2 * HEAD_SIZE + 64  # the embedding, the head and the last norm
        # Each of gloo's two threads may still hold the last tensor it sent. A whole layer is five such matrices.
        in_transit = 2 * MLP_MATRIX_SIZE
        assert 0 < second["most_whole"] <= largest_unit + in_transit


@under()
def test_a_precomputed_or_shared_reference_takes_no_memory(launch):
    held = {
        name: max(rank["embeddings_held"] for rank in launch[f"{name}-untied"].ranks)
        for name in ("full-other", "full-precomputed", "lora-off")
    }
    assert held == {"full-other": 2, "full-precomputed": 1, "lora-off": 1}


@under(SHARDED)
def test_collectives_do_not_grow_with_the_number_of_chunks(launch):
    many, one = (launch[name].ranks[0]["collectives"] for name in ("many-chunks", "one-chunk"))
    assert len(many) == len(one) > 0
    assert_equals_oracle(launch["many-chunks"].config, ROWS, launch.device, ranks=2)


# On the CPU, a full fine-tune in bf16 is in the test of a skipped step.
@under(cpu=["bf16-lora"], gpu=SIXTEEN_BIT)
def test_16_bits(launch, name):
    assert_as_close_as_unfused(launch[name].config, LONG_ROWS, launch.device, 2, casts_weights=launch.backend != "ddp")


@under(["ddp", "fsdp2", "zero2"], cpu=[], gpu=[None])
def test_an_overflow_is_skipped_on_all_ranks(launch):
    run = launch["overflow"]
    assert 0 < read_metrics(run.config.output_dir)[-1]["skipped_steps"] < 12
    assert "was skipped" in run.log and run.ranks[1]["log"].count("was skipped") == run.log.count("was skipped")
    assert all(parameter.isfinite().all() for parameter in oracle.load(run.config.output_dir).parameters())


@under(
    only((BACKENDS, ["check", "check-bf16-lora"]), (["fsdp2", "zero3"], ["check-lora", "check-bf16"])),
    cpu=["check", "check-lora", "check-bf16"],
    gpu=["check-bf16-lora"],
)
def test_check_passes(launch, name):
    rows = launch[name].ranks[0]["rows"]
    assert len(rows) >= 5 and all(row[-1] for row in rows), rows


# test_rounding.py has a live reference under every backend, without dropout.
@under(
    only((BACKENDS, ["equal-cached"]), (["fsdp2", "zero3"], ["equal-live"])),
    cpu=["equal-live", "equal-cached"],
    gpu=["equal-cached"],
)
def test_policy_and_reference_start_equal_in_bf16_with_dropout(launch, name):
    (first,) = read_metrics(launch[name].config.output_dir)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and abs(first["rewards/chosen"]) < 1e-6
    assert first["grad_norm"] > 0 and "differ" not in launch[name].log


@under(
    only((BACKENDS, ["live"]), (["fsdp", "zero2", "zero3"], ["synced"]), (SHARDED, ["lora"]), (["fsdp2"], ["cached"])),
    cpu=RESUMES,
    gpu=["live"],
)
def test_a_resumed_run_equals_the_unbroken_one(launch, name):
    resumed = launch[f"resumed-{name}"]
    assert "Resumed from" in resumed.log
    # Attention's backward on a GPU sums in no fixed order.
    assert_same_run(resumed.config, launch[f"unbroken-{name}"].config, 0 if launch.device == "cpu" else 1e-3)


@under(["ddp", "zero3"])
def test_a_stream_equals_the_oracle_and_resumes(launch):
    assert_equals_oracle(launch["streamed"].config, ROWS, launch.device, ranks=2)
    assert_same_run(launch["resumed-streamed"].config, launch["unbroken-streamed"].config)


@under(["ddp"])
def test_a_node_tokenises_once(launch):
    assert ["Read the tokens" in rank["log"] for rank in launch["new-data"].ranks] == [False, True]


@under(["ddp", "fsdp2", "zero2"])
def test_a_full_disk_is_named_and_costs_no_checkpoint(launch):
    for rank in launch.results["full-disk"]:
        assert "Cannot write to" in rank["error"] and "checkpoints there are whole" in rank["error"]
    resumed = launch["room-again"]
    assert "checkpoint-3." in resumed.log and not list(Path(resumed.config.output_dir).glob(".*"))
    assert_same_run(resumed.config, launch["unbroken-live"].config, 0 if launch.device == "cpu" else 1e-3)


@under(
    only(
        (BACKENDS, ["nan-bf16-none"]),
        (["zero1", "zero3"], ["nan", "nan-bf16-optimizer"]),
        (["fsdp2", "zero3"], ["nan-bf16-all"]),
    ),
    cpu=["nan", "nan-bf16-none", "nan-bf16-optimizer", "nan-bf16-all"],
)
def test_one_ranks_nan_skips_the_step_on_all(launch, name):
    run = launch[name]
    lines = read_metrics(run.config.output_dir)
    assert [line["grad_norm"] is None for line in lines] == [False, True, False] and lines[-1]["skipped_steps"] == 1
    assert all("Step 2 was skipped" in rank["log"] for rank in run.ranks)
    if run.config.bf16:
        assert_as_close_as_unfused(run.config, LONG_ROWS, launch.device, 2, casts_weights=launch.backend != "ddp")
    else:
        _, want = run_oracle(run.config, ROWS, launch.device, 2, learning_rates=[0.02, 0, 0.02])
        got = oracle.load(run.config.output_dir)
        assert max(update_errors(starting_model(run.config), got, want).values()) < 1e-4


@under(gpu=[None])
def test_the_fused_optimizer_clips_and_skips_by_itself(launch):
    config = launch["nan-adam"].config
    want, reference = starting_model(config), oracle.load(config.ref_model_name_or_path)
    optimizer = torch.optim.AdamW(want.parameters(), eps=0.1, weight_decay=0)
    history = oracle.train(want, reference, [ROWS[:8], ROWS[16:]], [0.1] * 2, optimizer=optimizer, max_grad_norm=0.5)
    assert all(step["grad_norm"] > 1 for step in history)
    assert max(update_errors(starting_model(config), oracle.load(config.output_dir), want).values()) < 1e-4


@under()
def test_layers_are_fused_wherever_their_weights_are_whole(launch):
    unfused = {"full-other-untied": [], "long-context": [], "lora-off-untied": ["fsdp"]}
    for name, backends in unfused.items():
        assert f"Layers: {0 if launch.backend in backends else 2} of 2 fused" in launch[name].log


@under(FAMILIES)
def test_later_epochs_take_the_scores_that_any_rank_made_in_the_first(launch):
    keys = OTHER | {"num_train_epochs": 2, "train_sampling_strategy": "random"}
    launch.add("remembered", keys)
    launch.add("scored-first", keys | CACHED)
    assert "does not run again" in launch["remembered"].log
    assert_same_run(launch["remembered"].config, launch["scored-first"].config, 1e-6)


@under(SHARDED, cpu=["gathers-False", "gathers-True"])
def test_a_step_gathers_no_more_than_plain_training_and_a_reference_forward(launch, name):
    ours, plain = (Counter(launch[name].ranks[0][way]) for way in ("ours", "plain"))
    assert ours and ours <= plain, ours - plain


@under()
def test_a_synced_reference_keeps_moves_that_bf16_would_round_away(launch):
    config = launch["slow-sync"].config
    start, policy = (oracle.load(path).lm_head.weight for path in (config.model_name_or_path, config.output_dir))
    moved = load_file(f"{config.output_dir}/checkpoint-1/reference.safetensors")["lm_head.weight"] - start
    assert (moved - 0.3 * (policy - start)).norm() < 0.01 * moved.norm()


@under()
def test_evaluating_and_saving_in_mid_run_with_fewer_pairs_than_ranks(launch):
    config = launch["mid-run"].config
    assert_equals_oracle(config, ROWS[:5], launch.device, ranks=2)
    _, want = oracle.score(oracle.load(config.output_dir), oracle.load(config.ref_model_name_or_path), ROWS[5:6])
    assert_same_metrics(read_metrics(config.output_dir)[-1], want, prefix="eval_")
    assert sorted(folder.name for folder in Path(config.output_dir).glob("*checkpoint*")) == [
        "checkpoint-1",
        "checkpoint-2",
    ]


@under()
def test_the_process_keeps_torchs_own_linear(launch):
    assert all(launch.results[name][0]["keeps_linear"] for name in ("full-other-untied", "eval"))


@under()
def test_eval_counts_each_pair_once(launch):
    run = launch["eval"]
    _, want = oracle.score(
        oracle.load(run.config.model_name_or_path), oracle.load(run.config.ref_model_name_or_path), ROWS
    )
    for scores in run.ranks:
        assert_same_metrics(scores, want, prefix="eval_")


@pytest.mark.parametrize("name, message", [("bad-row", "rank1.jsonl, row 2"), ("missing-tensor", "model.norm.weight")])
@under(["ddp", "zero3"])
def test_a_fault_on_one_rank_stops_all(launch, name, message):
    assert all(message in rank["error"] for rank in launch.results[name])
