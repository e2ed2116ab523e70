"""When sharded weights are gathered and gradients reduced, from a trace of two ranks."""

import pytest

from tests import tiny
from tests.distributed.test_ranks_agree import LORA, train  # noqa: F401  (a fixture)
from tests.launching import SHARDED
from tests.parity import DEVICES, assert_as_close_as_unfused, assert_equals_oracle, assert_same_run
from tests.unit.test_backend_config import write

ROWS, LAYERS = tiny.random_rows(23), 4
# A tiny layer's matrices. ZeRO-3 keeps its norms whole.
LAYER = 64 * (128 + 64 + 3 * 96)
JOB = "tests.distributed.jobs.collectives:train_with_a_timeline"


@pytest.fixture
def trace(train, model_pair):  # noqa: F811
    def trace(device="cpu", **keys):
        keys = model_pair(num_hidden_layers=LAYERS) | {"max_steps": 4, "layer_memory_gib": 1} | keys
        config, (first, second) = train(JOB, {}, device, ROWS, **keys)
        assert first["events"] == second["events"]
        return config, first["events"]

    return trace


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", SHARDED)
def test_the_next_layers_gather_is_issued_before_this_layers_work(trace, backend, device):
    _, events = trace(device, backend=backend, **{"gather_memory_gib": 0} if backend == "fsdp2" else {})
    starts = [place for place, (kind, _) in enumerate(events) if kind == "forward"]
    assert len(starts) == 2 * LAYERS

    def gathered(first, last):
        return sum(values for _, values in events[first:last])

    for begin, own in ((0, starts[:LAYERS]), (starts[LAYERS - 1], starts[LAYERS:])):  # the reference, then the policy
        # Two layers before the first one works, and none just before the last.
        assert gathered(begin, own[0]) >= 2 * LAYER and gathered(own[-2], own[-1]) < LAYER
        assert all(gathered(begin, start) >= (layer + 2) * LAYER for layer, start in enumerate(own[:-1]))
    if backend != "zero3":  # which still holds so small a model
        first_backward = events.index(["backward", 0])
        assert gathered(starts[-1], first_backward) >= 2 * LAYER


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", SHARDED)
def test_reductions_are_issued_while_earlier_layers_have_their_backward_to_do(trace, backend, device):
    kinds = [kind for kind, _ in trace(device, backend=backend)[1]]
    backwards = [place for place, kind in enumerate(kinds) if kind == "backward"]
    assert kinds[backwards[0] : backwards[-1]].count("reduce") >= LAYERS - 2


@pytest.mark.parametrize("device", DEVICES)
def test_zero3_gathers_ahead_where_the_reference_is_the_policy_without_its_adapter(tmp_path, trace, device):
    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 64}
    file = write(tmp_path, {"zero_optimization": zero | {"stage3_prefetch_bucket_size": "auto"}})
    config, events = trace(device, deepspeed=file, **LORA, ref_model_name_or_path=None, per_device_train_batch_size=3)
    starts = [place for place, (kind, _) in enumerate(events) if kind in ("forward", "backward")]
    assert len(starts) == 3 * LAYERS

    def gathered(first, last):
        return sum(values for _, values in events[first:last])

    assert gathered(0, starts[0]) >= 2 * LAYER
    # No last layer waits for its own gather: in the reference, the policy, or its backward.
    assert [gathered(*starts[end - 2 : end]) for end in (LAYERS, 2 * LAYERS, 3 * LAYERS)] == [0, 0, 0]
    assert_equals_oracle(config, ROWS, device, ranks=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "models_worth, gathers, reductions",
    # In float32, the policy, its gradients and the reference take the same. A step has three micro-batches.
    [(0, 9, 3), (1.1, 4, 3), (2.1, 4, 1), (3.1, 2, 1)],
)
def test_fsdp2_keeps_what_fits_through_a_step(trace, device, models_worth, gathers, reductions):
    model_gib = 4 * (LAYERS * LAYER + 2 * 64 * tiny.VOCAB) / 2**30
    keys = {"gather_memory_gib": models_worth * model_gib, "gradient_accumulation_steps": 3}
    config, events = trace(device, backend="fsdp2", **keys)
    assert events.count(["gather", LAYER + 2 * 64]) == gathers * LAYERS
    assert events.count(["reduce", 0]) == reductions * (LAYERS + 1)
    assert_equals_oracle(config, ROWS, device, ranks=2)


@pytest.mark.parametrize(
    "keys",
    [
        LORA | {"ref_model_name_or_path": None},
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5},
        {"bf16": True, "beta": 0.01, "learning_rate": 0.1},
    ],
    ids=["lora", "synced", "bf16"],
)
def test_no_kept_weight_outlives_its_step(tmp_path, trace, model_pair, keys):
    keys = model_pair() | keys
    evaluating = {"eval_dataset_name": tiny.write_rows(tmp_path / "eval.jsonl", ROWS[:5]), "eval_steps": 2}
    config, _ = trace(backend="fsdp2", gather_memory_gib=1, gradient_accumulation_steps=3, **evaluating, **keys)
    (assert_as_close_as_unfused if config.bf16 else assert_equals_oracle)(config, ROWS, ranks=2)


@pytest.mark.parametrize("keys", [{}, LORA | {"ref_model_name_or_path": None}], ids=["full", "lora"])
def test_a_run_that_keeps_its_gradients_resumes_bit_for_bit(tmp_path, train, keys):  # noqa: F811
    keys = keys | {"backend": "fsdp2", "gather_memory_gib": 1, "gradient_accumulation_steps": 3}
    keys |= {"rows": ROWS, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "save_total_limit": None}
    whole, _ = train(**keys)
    resuming = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-2"), "output_dir": str(tmp_path / "resumed")}
    resumed, _ = train(**keys, **resuming)
    assert_same_run(resumed, whole, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_kept_beside_a_layer_that_never_runs(train, model_pair, device):  # noqa: F811
    """On text, Llama 3.2 Vision skips its cross-attention layers."""
    rows = [{"prompt_ids": [5, 6, 7 + n], "chosen_ids": [20, 21 + n], "rejected_ids": [40 + n, 9]} for n in range(12)]
    keys = model_pair("mllama") | {"gradient_accumulation_steps": 3}
    config, _ = train(device=device, rows=rows, **keys, backend="fsdp2", gather_memory_gib=1)
    assert_equals_oracle(config, rows, device, ranks=2)
