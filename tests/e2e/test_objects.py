"""`train` and `evaluate` on loaded models, tokenizers, datasets and callbacks."""

import copy
import shutil

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, EarlyStoppingCallback, TrainerCallback

import dist_pref
from tests import oracle, tiny
from tests.distributed.jobs.accelerated import afresh
from tests.e2e.test_export import assert_same_tensors, export
from tests.e2e.test_saved_models import tensors
from tests.e2e.test_watching import ROWS, TURNING, overfitting
from tests.parity import DEVICES, PLAIN_SGD, SGD_RECIPE, assert_same_metrics, assert_same_run, read_metrics, run

IDS = torch.arange(20, 40)[None]


def config_in(folder, **keys):
    return dist_pref.Config(**PLAIN_SGD | {"output_dir": str(folder / "loaded"), "use_cpu": True} | keys)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["full", "new adapter", "adapter", "llava"])
def test_objects_train_as_their_files_do_and_the_model_gets_the_result(tmp_path, model_pair, kind, device):
    name = model_pair("llava" if kind == "llava" else "llama")["model_name_or_path"]
    name = tiny.save_adapter(tmp_path / "adapter", name, modules_to_save=["lm_head"]) if kind == "adapter" else name
    keys = {"use_peft": kind == "new adapter", "use_cpu": device == "cpu", "save_strategy": "steps"}
    rows = [{column: [id % 256 for id in ids] for column, ids in row.items()} for row in ROWS[:6]]
    want = run(tmp_path, rows, device, model_name_or_path=name, **keys)
    model, config = oracle.load(name, device), config_in(tmp_path, **keys)
    dist_pref.train(config, model=model, train_dataset=Dataset.from_list(rows))
    assert_same_run(want.model_copy(update={"output_dir": config.output_dir}), want, tolerance=1e-4)
    expected = oracle.load(want.output_dir, device)(input_ids=IDS.to(device)).logits
    torch.testing.assert_close(model(input_ids=IDS.to(device)).logits, expected, rtol=1e-4, atol=1e-4)
    assert not [*tmp_path.glob("loaded/base-model-*")]
    if kind != "adapter":
        assert_same_tensors(export(tmp_path / "loaded/checkpoint-2", tmp_path / "exported"), config.output_dir)

    scores = dist_pref.evaluate(config, model=model, ref_model=oracle.load(name), eval_dataset=Dataset.from_list(rows))
    assert_same_metrics(scores, oracle.score(oracle.load(want.output_dir), oracle.load(name), rows)[1], prefix="eval_")


def test_a_model_without_files_keeps_its_frozen_weights_exactly(tmp_path, policy):
    settings = AutoConfig.from_pretrained(policy["model_name_or_path"])
    settings.name_or_path = ""
    model = AutoModelForCausalLM.from_config(settings)
    model.model.layers[0].requires_grad_(False)
    before, data = (
        copy.deepcopy(model.state_dict()),
        Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
    )
    config = config_in(tmp_path, bf16=True)
    with pytest.raises(dist_pref.UsageError, match="give tokenizer"):
        dist_pref.train(config, model=model, train_dataset=data)
    dist_pref.train(config, model=model, tokenizer=tiny.make_tokenizer(), train_dataset=data)
    for name, tensor in tensors(config.output_dir).items():
        assert torch.equal(tensor, model.state_dict()[name]) and torch.equal(tensor, before[name]) == (".0." in name)


@pytest.mark.parametrize("source", ["loaded", "loaded/checkpoint-2"])
def test_an_adapter_on_a_changed_model_keeps_that_model_and_its_tokenizer(tmp_path, policy, source):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(policy["model_name_or_path"]), tiny.make_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(20)])
    model.resize_token_embeddings(len(tokenizer))
    config = config_in(tmp_path, use_peft=True, save_strategy="steps")
    dist_pref.train(config, model=model, tokenizer=tokenizer, train_dataset=Dataset.from_list(ROWS[:6]))
    merged = export(tmp_path / source, tmp_path / "merged", "--merge_adapter")
    assert len(AutoTokenizer.from_pretrained(merged)) == len(tokenizer)
    for folder in (merged, config.output_dir):
        torch.testing.assert_close(oracle.load(folder)(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_keeps_the_tokenizer_that_was_given(tmp_path, policy):
    (tokenizer := tiny.make_tokenizer()).eos_token = "<turn>"
    config = config_in(tmp_path, **policy, save_strategy="steps")
    dist_pref.train(config, tokenizer=tokenizer, train_dataset=Dataset.from_list(ROWS[:3]))
    assert (
        AutoTokenizer.from_pretrained(export(tmp_path / "loaded/checkpoint-1", tmp_path / "new")).eos_token == "<turn>"
    )


def test_two_views_of_one_stored_dataset_do_not_share_cached_tokens(tmp_path, model_pair):
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "data")
    stored, models = Dataset.load_from_disk(tmp_path / "data"), list(map(oracle.load, model_pair().values()))
    for rows in ([1, 2], [3, 4]):
        scores = dist_pref.evaluate(config_in(tmp_path, **model_pair()), eval_dataset={"a": stored.select(rows)})
        assert_same_metrics(scores, oracle.score(*models, [ROWS[row] for row in rows])[1], prefix="eval_a_")


@pytest.mark.parametrize("event, logging_steps", [("on_log", 2), ("on_step_end", 5)])
def test_a_callback_reads_the_metrics_and_ends_the_run(tmp_path, policy, event, logging_steps):
    def stop(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= 2

    class Reading(TrainerCallback):
        def on_train_end(self, args, state, control, **_):
            self.history = state.log_history

    keys = policy | {"dataset_name": tiny.write_rows(tmp_path / "data.jsonl", ROWS), "logging_steps": logging_steps}
    keys |= {"eval_dataset_name": keys["dataset_name"], "save_strategy": "steps"}
    config, callbacks = config_in(tmp_path, **keys), [type("Stop", (TrainerCallback,), {event: stop}), Reading()]
    last = dist_pref.train(config, callbacks=callbacks)
    assert callbacks[1].history == read_metrics(config.output_dir) == [last]
    assert_same_run(config, run(tmp_path, ROWS, **keys, max_steps=2))

    shutil.rmtree(tmp_path / "out")
    dist_pref.train(config_in(tmp_path, **keys, resume_from_checkpoint=True))
    assert_same_tensors(config.output_dir, run(tmp_path, ROWS, **keys).output_dir)


@pytest.mark.parametrize("kind", ["full", "new adapter", "adapter", "new tokens", "new adapter and tokens"])
def test_a_stopped_run_resumes_with_the_same_objects(tmp_path, policy, kind):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step in (1, 2)

    name = policy["model_name_or_path"]
    name = tiny.save_adapter(tmp_path / "adapter", name) if kind == "adapter" else name
    keys = {"use_peft": "new adapter" in kind, "save_strategy": "steps", "resume_from_checkpoint": True}
    if "tokens" in kind:
        markers = [f"<marker {number}>" for number in range(9)]
        (template := tiny.make_tokenizer(template=tiny.CHAT_TEMPLATE.replace("<turn>", "".join(markers)))).add_tokens(
            markers, special_tokens=True
        )
        keys["chat_template_path"] = tiny.save_model(tmp_path / "chat", tokenizer=template)
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}], "chosen": f"{n}", "rejected": "No"} for n in range(9)]
    data = Dataset.from_list(rows)
    unbroken, stopped = ({"model": oracle.load(name), "tokenizer": tiny.make_tokenizer()} for _ in range(2))
    dist_pref.train(config_in(tmp_path, **keys, output_dir=str(tmp_path / "unbroken")), **unbroken, train_dataset=data)
    for step in (1, 2, 3):
        last = dist_pref.train(config_in(tmp_path, **keys), **stopped, train_dataset=data, callbacks=[Stop()])
        assert last["step"] == step
    assert_same_tensors(tmp_path / "loaded", tmp_path / "unbroken")
    torch.testing.assert_close(stopped["model"].state_dict(), unbroken["model"].state_dict(), rtol=0, atol=0)


def test_a_new_run_starts_from_a_stopped_ones_result(tmp_path, policy):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    model, keys = oracle.load(policy["model_name_or_path"]), {"save_strategy": "steps", "resume_from_checkpoint": True}
    dist_pref.train(config_in(tmp_path, **keys), model=model, train_dataset=Dataset.from_list(ROWS), callbacks=[Stop()])
    want = run(tmp_path, ROWS[:3], model_name_or_path=str(tmp_path / "loaded"))
    config = config_in(tmp_path, **keys, output_dir=str(tmp_path / "next"))
    dist_pref.train(config, model=model, train_dataset=Dataset.from_list(ROWS[:3]))
    assert_same_tensors(config.output_dir, want.output_dir)


@pytest.mark.parametrize(
    "kind, loss_type, order", [("DPOConfig", "sigmoid", "sequential"), ("KTOConfig", "kto", "random")]
)
def test_trls_config_is_taken_as_a_recipe(tmp_path, policy, kind, loss_type, order):
    import trl

    keys = SGD_RECIPE | {"beta": 0.3, "use_cpu": True, "eval_strategy": "steps"}
    with afresh():
        arguments = getattr(trl, kind)(str(tmp_path / "loaded"), **keys)
    objects = {"model": oracle.load(policy["model_name_or_path"]), "eval_dataset": Dataset.from_list(ROWS[6:9])}
    last = dist_pref.train(arguments, **objects, train_dataset=Dataset.from_list(ROWS[:6]))
    want = run(
        tmp_path, ROWS[:6], **policy, beta=0.3, loss_type=loss_type, train_sampling_strategy=order, plan_steps=True
    )
    assert_same_tensors(tmp_path / "loaded", want.output_dir)
    scores = dist_pref.evaluate(arguments, **objects, ref_model=oracle.load(policy["model_name_or_path"]))
    assert scores["eval_loss"] == pytest.approx(last["eval_loss"])


def test_transformers_own_early_stopping_works(tmp_path, policy):
    keys = overfitting(tmp_path) | {"load_best_model_at_end": True}
    model, config = oracle.load(policy["model_name_or_path"]), config_in(tmp_path, **keys)
    last = dist_pref.train(
        config, model=model, train_dataset=Dataset.from_list(TURNING), callbacks=[EarlyStoppingCallback(2)]
    )
    best = export(tmp_path / "loaded/checkpoint-3", tmp_path / "best")
    assert last["step"] == 5 and torch.equal(model.lm_head.weight, tensors(best)["lm_head.weight"])


@pytest.mark.parametrize(
    "objects, message",
    [
        ({"model": "a name"}, "this is a str"),
        ({"train_dataset": ROWS}, "must be a datasets.Dataset"),
        ({"callbacks": [print]}, "must be a transformers.TrainerCallback"),
        ({"callbacks": [type("Own", (TrainerCallback,), {"on_substep_end": print})]}, "on_substep_end, which is never"),
    ],
)
def test_an_object_that_cannot_serve_is_refused(tmp_path, policy, objects, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        dist_pref.train(config_in(tmp_path, **policy), **objects)
