"""The kernels are chosen at start-up, and all ranks use the same ones."""

import pytest

from dist_pref.kernels.attention import dispatch
from tests import tiny
from tests.families import models_of
from tests.parity import PLAIN_SGD, run


@pytest.mark.parametrize(
    "kind, layout, kernel", [("llama", "padded", "norm_rotate_backward"), ("qwen3-next", "auto", "expert_gate")]
)
def test_a_kernel_that_fails_on_one_rank_runs_on_none(tmp_path, model_pair, two_ranks, kind, layout, kernel):
    keys = PLAIN_SGD | models_of(model_pair, kind) | {"use_cpu": True, "layout": layout, "max_steps": 1}
    keys["dataset_name"] = tiny.write_rows(tmp_path / "rows.jsonl", tiny.random_rows(6))

    def calls(failing_rank):
        own = {"failing_rank": failing_rank, "output_dir": str(tmp_path / str(failing_rank))}
        results = two_ranks["cpu"].run("tests.distributed.jobs.kernels:train_counting_fast_calls", **keys, **own)
        return [result["calls"] for result in results]

    assert all({"score", "gate_backward", kernel} <= each.keys() for each in calls(None))
    assert calls(1) == [{}, {}]


@pytest.mark.parametrize("prompt_tokens, is_long", [(14, False), (15, True)])
def test_cudnn_is_tried_only_for_data_with_a_long_sequence(
    tmp_path, policy, cudnn_in_plain_torch, monkeypatch, prompt_tokens, is_long
):
    """With this fixture, a sequence of more than 16 tokens is long."""
    tried = []
    monkeypatch.setattr(dispatch, "trial_fault", lambda kernel, *_: tried.append(kernel))
    run(tmp_path, [{"prompt_ids": [*range(prompt_tokens)], "chosen_ids": [50, 51], "rejected_ids": [80]}], **policy)
    assert (dispatch.Cudnn in tried) == bool(cudnn_in_plain_torch) == is_long
