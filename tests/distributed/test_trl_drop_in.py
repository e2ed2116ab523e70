"""Our `DPOTrainer` beside TRL's own, and the manual's loop under `Accelerator.prepare`, on two ranks."""

import pytest
import torch
from safetensors.torch import load_file

from tests import oracle
from tests.distributed.jobs.own_loop import LEARNING_RATE, STEPS
from tests.e2e.test_trl_drop_in import VARIANTS, assert_same_logs
from tests.launching import run_jobs
from tests.parity import update_errors

JOBS = "tests.distributed.jobs.accelerated"
# accelerate shards only on GPUs.
SET_UPS = [
    ("ddp", "cpu"),
    *(pytest.param((set_up, "cuda"), marks=pytest.mark.gpu) for set_up in ("ddp", "fsdp", "fsdp2", "zero3")),
]


WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp": "FullyShardedDataParallel",
    "fsdp2": "FSDPLlama",
    "zero3": "partitioned: True",
}


@pytest.mark.parametrize("case", SET_UPS, ids="-".join)
def test_under_accelerate(tmp_path, model_pair, case):
    """Each set-up has its own launch, since accelerate changes the process."""
    (set_up, device), folder = case, tmp_path
    keys = model_pair() | {"set_up": set_up, "use_cpu": device == "cpu"}
    jobs = (
        {}
        if set_up == "fsdp"
        else {"example": (f"{JOBS}:accelerate_example", keys | {"output": str(folder / "example")})}
    )
    for name, others in {"full": {"ref_model_name_or_path": None}, "lora": VARIANTS["lora"][1]}.items():
        for ours in (True, False):
            jobs[f"{name}-{ours}"] = f"{JOBS}:trl_trainer", keys | others | {"ours": ours, "output_dir": str(folder)}
    results = run_jobs(jobs)
    for name in ("full", "lora"):
        assert_logs_what_trl_logs(set_up, results, name)
    if "example" in jobs:  # test_own_loop.py has FSDP1
        assert_manuals_loop_equals_oracle(set_up, jobs, results)


def assert_logs_what_trl_logs(set_up, results, name):
    ours, theirs = (results[f"{name}-{ours}"][0] for ours in (True, False))
    assert "error" not in theirs, theirs["error"]
    assert "error" not in ours, ours["error"]
    assert WRAPPERS[set_up] in ours["wrapper"].replace("PeftModel", "Llama") and "Layout: shared_prompt" in ours["log"]
    assert_same_logs(ours, theirs)


def assert_manuals_loop_equals_oracle(set_up, jobs, results):
    keys, ranks = jobs["example"][1], results["example"]
    assert "error" not in ranks[0], ranks[0]["error"]
    assert WRAPPERS[set_up] in ranks[0]["wrapper"]
    start, got, want = (oracle.load(keys["model_name_or_path"]) for _ in range(3))
    history = oracle.train(want, oracle.load(keys["ref_model_name_or_path"]), STEPS, [LEARNING_RATE] * len(STEPS))
    losses = torch.tensor([rank["losses"] for rank in ranks]).mean(0)
    assert losses.tolist() == pytest.approx([step["loss"] for step in history], rel=1e-4)
    got.load_state_dict(load_file(f"{keys['output']}-1"))
    assert max(update_errors(start, got, want).values()) < 1e-4
