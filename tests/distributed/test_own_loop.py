"""`redirect_forward` and `gather_parameters` in the manual's own script, against the oracle."""

import pytest
import torch
from safetensors.torch import load_file

from tests import oracle
from tests.distributed.jobs.own_loop import LEARNING_RATE, STEPS
from tests.launching import Results
from tests.parity import DEVICES, update_errors

JOBS = "tests.distributed.jobs.own_loop"
WRAPPERS = [
    "none",
    "ddp",
    "fsdp",
    "fsdp-flat",
    "fsdp-own-head",
    "fsdp-flat-own-head",
    "fsdp2",
    "fsdp2-own-head",
    "zero3",
]
LOOPS = {f"{wrapper}-redirect": (wrapper, "redirect", {}) for wrapper in WRAPPERS} | {
    "zero3-gather": ("zero3", "gather", {}),
    "zero3-gather-bias": ("zero3", "gather", {"kind": "phi"}),
    "zero3-gather-tied": ("zero3", "gather", {"tied": True}),
}
SCORED = ["ddp", "fsdp", "fsdp-flat-own-head", "fsdp2", "fsdp2-own-head", "zero3"]
REFUSED = {
    "ddp bare": "each rank would keep its own gradients",
    "fsdp bare": "sharded by FSDP",
    "fsdp2 bare": "sharded by FSDP",
    "zero3 bare": "partitioned by ZeRO-3",
    # Last, as it leaves DeepSpeed in the middle of a backward.
    "zero3 early-exit": "Call backward inside the gather_parameters block",
}
ALLOWED = {"zero3 gather-inside": False, "zero3 early-exit tied": True}


@pytest.fixture(scope="module", params=DEVICES)
def launch(request, tmp_path_factory, model_pair, two_ranks):
    folder, jobs = tmp_path_factory.mktemp("own-loop"), {}
    for name, (wrapper, way, model) in LOOPS.items():
        keys = {"wrapper": wrapper, "way": way, "device": request.param, "output": str(folder / name)}
        jobs[name] = (f"{JOBS}:own_loop", keys | model_pair(**model))
    for wrapper in SCORED:
        keys = {"wrapper": wrapper, "device": request.param, "output": str(folder / f"{wrapper}-scored")}
        jobs[f"{wrapper}-scored"] = (f"{JOBS}:preference_loss", keys | model_pair())
    for name in [*ALLOWED, *REFUSED]:
        wrapper, way, *_ = name.split()
        path = model_pair(tied=ALLOWED.get(name, False))["model_name_or_path"]
        jobs[name] = (
            f"{JOBS}:misuse",
            {"wrapper": wrapper, "way": way, "model_name_or_path": path, "device": request.param},
        )
    return jobs, Results(two_ranks[request.param], jobs)


@pytest.mark.parametrize("name", [*LOOPS, *(f"{wrapper}-scored" for wrapper in SCORED)])
def test_the_manuals_script_equals_the_oracle(launch, name):
    keys, ranks = launch[0][name][1], launch[1][name]
    start, got, want = (oracle.load(keys["model_name_or_path"]) for _ in range(3))
    history = oracle.train(want, oracle.load(keys["ref_model_name_or_path"]), STEPS, [LEARNING_RATE] * 3)
    losses = torch.tensor([rank["losses"] for rank in ranks]).mean(0)
    assert losses.tolist() == pytest.approx([step["loss"] for step in history], rel=1e-4)
    for rank in range(2):
        got.load_state_dict(load_file(f"{keys['output']}-{rank}"), strict=False)
        assert max(update_errors(start, got, want).values()) < 1e-4


@pytest.mark.parametrize("name", ALLOWED)
def test_a_needless_gather_or_an_early_exit_with_a_tied_head_does_no_harm(launch, name):
    assert all(rank["grad_norm"] > 0 for rank in launch[1][name])


@pytest.mark.parametrize("name", REFUSED)
def test_a_use_that_cannot_work_says_what_to_do(launch, name):
    for rank in launch[1][name]:
        assert REFUSED[name] in rank["error"] and "redirect_forward" in rank["error"]
