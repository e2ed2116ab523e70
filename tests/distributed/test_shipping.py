"""Samples, the best model, exports, row scores and loaded objects, on two ranks."""

import itertools
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

import dist_pref
from tests import oracle, tiny
from tests.e2e.test_export import assert_same_tensors, export
from tests.e2e.test_watching import ROWS, TURNING, assert_samples_are_the_models, lines_of, overfitting, sampling
from tests.launching import BACKENDS, SHARDED
from tests.parity import DEVICES, PLAIN_SGD, assert_equals_oracle, assert_same_metrics, assert_same_run, read_metrics

# Each is a backend, and whether the run trains LoRA. ZeRO-1 and ZeRO-2 hold and save their weights alike.
SAMPLED = [*itertools.product(["ddp", *SHARDED], [False, True]), ("zero1", True), ("zero2", False)]
SPLIT = {"backend": "fsdp2", "sequence_parallel_size": 2, "per_device_train_batch_size": 4}


@pytest.fixture(params=DEVICES)
def launch(request, tmp_path, two_ranks, model_pair):
    def launch(rows, job="train", name="out", **keys):
        paths = {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", rows), "output_dir": str(tmp_path / name)}
        own = {"use_cpu": request.param == "cpu", "per_device_train_batch_size": 2, "ddp_timeout": 120}
        keys = PLAIN_SGD | model_pair() | paths | own | keys
        results = two_ranks[request.param].run(job, **keys)
        assert "error" not in results[0], results[0]["error"]
        return dist_pref.Config(**keys), results

    return launch


@pytest.mark.parametrize(
    "keys",
    [*({"backend": name, "use_peft": lora} for name, lora in SAMPLED), SPLIT],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_samples_leave_the_run_alone_and_its_checkpoint_exports(tmp_path, launch, keys):
    keys = keys | sampling(tmp_path) | {"eval_steps": 1, "eval_on_start": True, "save_strategy": "steps"}
    config, _ = launch(ROWS[:8], **keys, learning_rate=0.1)
    assert_samples_are_the_models(config, ROWS[1:])
    assert_equals_oracle(config, ROWS[:8], "cpu" if config.use_cpu else "cuda", ranks=1 + (keys != keys | SPLIT))
    assert_same_tensors(export(Path(config.output_dir, "checkpoint-2"), tmp_path / "exported"), config.output_dir)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_best_model_is_saved_with_its_whole_update(tmp_path, launch, backend):
    keys = overfitting(tmp_path) | {"backend": backend, "bf16": True, "dtype": "bfloat16", "save_dtype": "float32"}
    config, _ = launch(TURNING, **keys, load_best_model_at_end=True, early_stopping_patience=2, weight_decay=0.1)
    lines = read_metrics(config.output_dir)
    best = min(lines, key=lambda line: line["eval_loss"])["step"]
    assert len(lines) == best + 2 < 6
    if config.use_cpu:  # a GPU sums in no fixed order
        short, _ = launch(TURNING, name="short", **keys, max_steps=best, weight_decay=0.1)
        assert_same_tensors(config.output_dir, short.output_dir)


@pytest.mark.parametrize("keys", [{"backend": "zero3"}, SPLIT, {"backend": "ddp", "loss_type": ["sigmoid", "aot"]}])
def test_rows_are_scored_in_file_order(tmp_path, launch, model_pair, keys):
    launch(
        ROWS[:7], "evaluate", **keys, scores_path=str(file := tmp_path / "scores.jsonl"), per_device_eval_batch_size=3
    )
    models = list(map(oracle.load, model_pair().values()))
    for number, (line, row) in enumerate(zip(lines_of(file), ROWS[:7], strict=True), start=1):
        want = oracle.score(*models, [row])[1] | {"row": number, "lengths/chosen": len(row["chosen_ids"])}
        assert_same_metrics(line, {name: value for name, value in want.items() if name != "loss"})


def train_objects(**keys):
    """A job: only rank 1's callback asks to stop."""

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2 and not state.is_world_process_zero

    model, data = AutoModelForCausalLM.from_pretrained(keys["model_name_or_path"]), Dataset.from_list(ROWS)
    dist_pref.train(dist_pref.Config(**keys), model=model, train_dataset=data, callbacks=[Stop])
    return {"logits": model(input_ids=torch.arange(9)[None]).logits[0, -1].tolist()}


@pytest.mark.parametrize("keys", [{"backend": "fsdp2"}, {"backend": "zero3", "use_peft": True}])
def test_every_ranks_loaded_model_gets_the_result(launch, keys):
    config, ranks = launch(ROWS, f"{__name__}:train_objects", **keys)
    assert_equals_oracle(config, ROWS[:8], "cpu" if config.use_cpu else "cuda", ranks=2)
    want = oracle.load(config.output_dir)(input_ids=torch.arange(9)[None]).logits[0, -1].tolist()
    assert ranks[0]["logits"] == ranks[1]["logits"] == pytest.approx(want, abs=1e-5)


def test_8_bit_adamw_resumes_under_ddp(tmp_path, launch):
    keys = {"backend": "ddp", "optim": "adamw_8bit", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    whole, _ = launch(ROWS[:12], **keys)
    resumed, _ = launch(ROWS[:12], name="resumed", **keys, resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"))
    assert_same_run(resumed, whole, tolerance=0 if whole.use_cpu else 1e-3)
