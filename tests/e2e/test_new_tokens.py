"""A chat template's tokens on a base model that lacks them, and tokens that a model has but never learnt."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import dist_pref
from dist_pref.cli.inspect import inspect_lines
from dist_pref.cli.main import main
from dist_pref.common.hashing import hash_json
from dist_pref.training.setup.inputs import Inputs
from tests import new_tokens, oracle, tiny
from tests.e2e.test_saved_models import save_vision_model
from tests.new_tokens import FIRST_ID, IDS, MARKERS, ROWS, TEMPLATE, assert_equals_grown_oracle, logits, save_base
from tests.parity import PLAIN_SGD, assert_equals_oracle, read_metrics, run, run_oracle

LORA = {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj"]}
SAVING = {"save_strategy": "steps", "save_steps": 1}
BOTH = {"embed_tokens": IDS, "lm_head": IDS}
FULL = {"vocab_size": FIRST_ID}  # no spare rows


@pytest.fixture
def keys(tmp_path):
    """Makes the keys that name a base model and a template."""

    def make(*arguments, **model):
        base = save_base(tmp_path / "base", *arguments, **model)
        return {"model_name_or_path": base, "chat_template_path": new_tokens.save_template(tmp_path)}

    return make


def export(source, folder, *flags):
    assert main(["export", str(source), "--output_dir", str(folder), *flags]) == 0
    return folder


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=0)


def assert_is_chat_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(ROWS[0]["prompt"], add_generation_prompt=True, return_dict=False)
    assert prompt == new_tokens.id_rows()[0]["prompt_ids"]
    assert IDS[1] in GenerationConfig.from_pretrained(folder).eos_token_id


def inspected(folder, **keys):
    config = dist_pref.Config(dataset_name=tiny.write_rows(folder / "rows.jsonl", ROWS), **keys)
    return list(map(json.loads, inspect_lines(config, as_json=True)))


@pytest.mark.parametrize("model", [FULL, FULL | {"tied": True}, {}], ids=["untied", "tied", "spare rows"])
def test_a_full_fine_tune(tmp_path, keys, model):
    config = run(tmp_path, ROWS, **keys(**model), **SAVING)
    assert read_metrics(config.output_dir)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    trained = assert_equals_grown_oracle(config)
    Path(config.chat_template_path).unlink()
    for folder in (config.output_dir, export(tmp_path / "out/checkpoint-2", tmp_path / "exported")):
        assert_same_logits(folder, trained)
        assert_is_chat_model(folder)


GEMMA_4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": FIRST_ID}


@pytest.mark.parametrize(
    "kind, model, lora, in_peft",
    [
        ("llama", FULL, {}, BOTH),
        ("llama", FULL | {"tied": True}, {}, IDS),
        ("llama", {}, {"lora_trainable_token_indices": [40]}, BOTH | {"embed_tokens": [40, *IDS]}),
        ("llama", FULL, {"lora_modules_to_save": ["lm_head"]}, {"embed_tokens": IDS}),
        ("llama", FULL | {"tied": True}, {"lora_modules_to_save": ["lm_head"]}, None),
        ("phi", FULL, {}, {"embed_tokens": IDS}),
        ("gemma4_text", FULL | GEMMA_4, {}, BOTH | {"embed_tokens_per_layer": IDS}),
    ],
    ids=["untied", "tied", "spare rows", "whole head", "whole tied", "head with a bias", "embeddings per layer"],
)
def test_lora_trains_and_holds_the_new_rows(tmp_path, keys, kind, model, lora, in_peft):
    config = run(tmp_path, ROWS, **keys(kind, **model), **LORA | lora, **SAVING)
    whole = [name for name in BOTH if in_peft != IDS and name not in (in_peft or ())]
    trained = assert_equals_grown_oracle(config, lora_trainable_token_indices=in_peft, lora_modules_to_save=whole)
    assert_same_logits(export(tmp_path / "out/checkpoint-2", tmp_path / "exported"), trained)
    assert_same_logits(merged := export(config.output_dir, tmp_path / "merged", "--merge_adapter"), trained)
    assert_is_chat_model(merged)
    assert oracle.load(merged).config.tie_word_embeddings == (in_peft == IDS)


def test_a_separate_reference_gets_rows_from_its_own_weights(tmp_path, keys):
    reference = save_base(tmp_path / "reference", drift=0.01, **FULL)
    assert_equals_grown_oracle(run(tmp_path, ROWS, **keys(**FULL), ref_model_name_or_path=reference))


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_the_result_is_evaluated_against_its_base_and_trains_on(tmp_path, keys, lora):
    given = keys(**FULL) | lora
    config = run(tmp_path, ROWS, **given, eval_dataset_name=str(tmp_path / "rows.jsonl"))
    result = {"model_name_or_path": config.output_dir, "ref_model_name_or_path": config.model_name_or_path}
    margin = read_metrics(config.output_dir)[-1]["eval_rewards/margins"]
    assert margin > 0.01
    assert dist_pref.evaluate(config.with_keys(result))["eval_rewards/margins"] == pytest.approx(margin, rel=1e-4)
    second = run(tmp_path, ROWS, **given | {"model_name_or_path": config.output_dir}, output_dir=str(tmp_path / "on"))
    history, trained = run_oracle(second, new_tokens.id_rows())
    assert read_metrics(second.output_dir)[-1]["loss"] == pytest.approx(history[-1]["loss"], rel=1e-4)
    assert_same_logits(second.output_dir, logits(trained))


def test_a_saved_adapter_takes_new_tokens_unless_it_has_rows_of_its_own(tmp_path, keys):
    given = keys(**FULL)
    base = given.pop("model_name_or_path")
    config = run(tmp_path, ROWS, **given, model_name_or_path=tiny.save_adapter(tmp_path / "plain", base))
    grown = tiny.save_adapter(
        tmp_path / "oracle", new_tokens.save_grown(base, tmp_path / "grown"), trainable_token_indices=BOTH
    )
    save_file(
        load_file(file := Path(grown, "adapter_model.safetensors")) | load_file(tmp_path / "plain" / file.name), file
    )
    _, trained = run_oracle(config.model_copy(update={"model_name_or_path": grown}), new_tokens.id_rows())
    assert_same_logits(config.output_dir, logits(trained))
    with_head = tiny.save_adapter(tmp_path / "with-head", base, modules_to_save=["lm_head"])
    with pytest.raises(dist_pref.UsageError, match="Merge it first"):
        run(tmp_path, ROWS, **given, model_name_or_path=with_head, output_dir=str(tmp_path / "refused"))


@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_run_resumes(tmp_path, keys, lora):
    config = run(tmp_path, ROWS, **keys(**FULL), **lora, **SAVING)
    again = {"output_dir": str(tmp_path / "again"), "resume_from_checkpoint": str(tmp_path / "out/checkpoint-1")}
    dist_pref.train(config.with_keys(again))
    assert torch.equal(logits(tmp_path / "again"), logits(config.output_dir))


def test_a_checkpoint_from_before_tokens_were_added_keeps_its_markers_as_text(tmp_path, keys):
    given = keys(**FULL) | SAVING
    config = run(tmp_path, ROWS, **given, add_template_tokens=False)
    index = json.loads((file := tmp_path / "out/checkpoint-1/checkpoint.json").read_text())
    del index["checksum"], index["run"]["tokens"], index["run"]["config"]["add_template_tokens"]
    file.write_text(json.dumps(index | {"checksum": hash_json(index)}))
    again = run(tmp_path, ROWS, **given, output_dir=str(tmp_path / "again"), resume_from_checkpoint=str(file.parent))
    assert len(AutoTokenizer.from_pretrained(again.output_dir)) == FIRST_ID
    assert torch.equal(*(oracle.load(each.output_dir).lm_head.weight for each in (config, again)))


@pytest.mark.parametrize(
    "model, lora, is_wrapped",
    [(FULL, {}, False), ({}, {}, False), (FULL | {"tied": True}, LORA, False), (FULL | {"tied": True}, LORA, True)],
    ids=["full", "spare rows", "lora", "peft's model"],
)
def test_a_loaded_model_and_its_tokenizer_get_the_tokens(tmp_path, keys, model, lora, is_wrapped):
    given = keys(**model)
    base, data = given.pop("model_name_or_path"), tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    config = dist_pref.Config(**PLAIN_SGD, **given, **lora, dataset_name=data, output_dir=str(tmp_path / "out"))
    loaded, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if is_wrapped:
        torch.manual_seed(config.seed)
        loaded = get_peft_model(
            loaded, LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj"], task_type="CAUSAL_LM")
        )
    dist_pref.train(config, model=loaded, tokenizer=tokenizer)
    named = config.with_keys({"model_name_or_path": base})
    assert_same_logits(loaded, assert_equals_grown_oracle(named, lora_trainable_token_indices=IDS))
    assert tokenizer.convert_tokens_to_ids(MARKERS) == IDS and tokenizer.chat_template == TEMPLATE
    assert IDS[1] in loaded.generation_config.eos_token_id
    # The tokenizer in its files still lacks the tokens, which must not start anew.
    saved = dist_pref.evaluate(config.with_keys({"model_name_or_path": config.output_dir}))
    assert dist_pref.evaluate(config, model=loaded)["eval_logps/chosen"] == pytest.approx(saved["eval_logps/chosen"])


def test_a_loaded_float32_model_grows_in_bfloat16(tmp_path, keys):
    given = keys(**FULL) | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "dtype": "bfloat16"}
    config = dist_pref.Config(**PLAIN_SGD | given | {"optim": "adamw", "bf16": True}, output_dir=str(tmp_path / "out"))
    dist_pref.train(config, model=(loaded := AutoModelForCausalLM.from_pretrained(config.model_name_or_path)))
    assert read_metrics(config.output_dir)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_same_logits(loaded, logits(config.output_dir))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_vision_language_model_grows(tmp_path, kind, lora):
    tokenizer = AutoTokenizer.from_pretrained(base := save_vision_model(tmp_path / "base", kind))
    rows = oracle.load(base).get_input_embeddings().num_embeddings
    tokenizer.add_tokens([f"<spare{number}>" for number in range(len(tokenizer), rows)])
    tokenizer.save_pretrained(base)
    config = run(tmp_path, ROWS, model_name_or_path=base, chat_template_path=new_tokens.save_template(tmp_path), **lora)
    whole = export(config.output_dir, tmp_path / "whole", *["--merge_adapter"] * bool(lora))
    assert AutoTokenizer.from_pretrained(whole).convert_tokens_to_ids(MARKERS) == [rows, rows + 1]
    assert oracle.load(whole).get_output_embeddings().out_features == rows + 2
    scores = [
        dist_pref.evaluate(config.with_keys({"model_name_or_path": str(folder)} | dict.fromkeys(lora)))
        for folder in (config.output_dir, whole)
    ]
    assert scores[0]["eval_logps/chosen"] == pytest.approx(scores[1]["eval_logps/chosen"], rel=1e-4)


def test_samples_stop_at_the_end_of_a_files_turn(tmp_path, keys, log):
    learning = {"loss_type": "sft", "optim": "adamw", "learning_rate": 0.01, "max_steps": 12, "logging_steps": 12}
    sampling = {"eval_dataset_name": str(tmp_path / "rows.jsonl"), "num_eval_samples": 1, "eval_max_new_tokens": 8}
    config = run(tmp_path, ROWS[:1], **keys(**FULL), **learning, **sampling)
    assert json.loads(Path(config.output_dir, "samples.jsonl").read_text())["completion"] == "Yes.<turn|>"
    assert "New tokens: <|turn>, <turn|>." in log.text and "will not stop" not in log.text


@pytest.mark.parametrize("command", [["check"], ["estimate", "--gpus", "1"]], ids=str)
@pytest.mark.parametrize("lora", [[], ["--use_peft"]], ids=["full", "lora"])
def test_the_other_commands(tmp_path, keys, command, lora):
    flags = keys(**FULL) | {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS)}
    assert main([*command, *lora, *(word for key, value in flags.items() for word in (f"--{key}", value))]) == 0


def test_a_chat_model_gives_its_template_its_special_tokens_and_its_stops(tmp_path, keys):
    theirs = tiny.make_tokenizer(template=TEMPLATE)
    theirs.add_tokens(["  ", "Hello"])  # these would change how plain text splits
    theirs.add_tokens([*MARKERS, "<call>"], special_tokens=True)
    theirs.eos_token = MARKERS[1]
    theirs.save_pretrained(chat := tmp_path / "chat")
    GenerationConfig(eos_token_id=theirs.convert_tokens_to_ids([MARKERS[1], "<call>"])).save_pretrained(chat)
    config = run(tmp_path, ROWS, **keys(**FULL) | {"chat_template_path": str(chat)}, **SAVING)
    shutil.rmtree(chat)
    for folder in (config.output_dir, export(tmp_path / "out/checkpoint-2", tmp_path / "exported")):
        assert_is_chat_model(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == MARKERS[1] and len(tokenizer) == FIRST_ID + 3
        assert set(GenerationConfig.from_pretrained(folder).eos_token_id) == {1, IDS[1], FIRST_ID + 2}


def test_eos_token_ends_the_answers_and_stops_the_result(tmp_path, policy):
    rows = [{"prompt": "Q", "chosen": "3", "rejected": "4"}]
    config = run(tmp_path, rows, **policy, **SAVING, eos_token="<turn>")
    assert [json.loads(line)["chosen_ids"][1:] for line in inspect_lines(config, as_json=True)] == [[2]]
    for folder in (config.output_dir, export(tmp_path / "out/checkpoint-1", tmp_path / "exported")):
        assert AutoTokenizer.from_pretrained(folder).eos_token == "<turn>"
        assert set(GenerationConfig.from_pretrained(folder).eos_token_id) == {1, 2}


@pytest.mark.parametrize(
    "turn, tokens",
    [
        ("{{ '<|' + m.role + '|>' + m.content }}", {"<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"}),
        ("[INST] <<SYS>>{{ m.content }}{{ [m][0].role }} [/INST]</s>", {"[INST]", "[/INST]", "<<SYS>>"}),
        ("<start_of_turn>{{ m.content }}{% if m.tool_calls %}<call>{% endif %}", {"<start_of_turn>", "<call>"}),
        ("{{ m.content }}{% if tools %}Write <name> after <|tools|>.{% endif %}", {"<|tools|>"}),
        ("<\uff5cend\u2581of\uff5c>{{ m.content }} 1 < 2 > [a]", {"<\uff5cend\u2581of\uff5c>"}),
    ],
)
def test_the_markers_that_a_file_needs(tmp_path, policy, turn, tokens):
    (file := tmp_path / "chat.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    tokenizer = Inputs.resolve(dist_pref.Config(**policy, chat_template_path=str(file))).tokenizer
    assert tokenizer.get_vocab().keys() - tiny.make_tokenizer().get_vocab().keys() == tokens


def test_markers_that_the_model_knows_as_text_stay_text(tmp_path, keys):
    given = keys()
    assert inspected(tmp_path, **given) == new_tokens.id_rows()
    own = tiny.save_model(tmp_path / "own", tokenizer=tiny.make_tokenizer(template=TEMPLATE))
    assert inspected(tmp_path, **given | {"model_name_or_path": own}) == inspected(tmp_path, model_name_or_path=own)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"eos_token": "<|typo|>"}, "eos_token is '<|typo|>', which is not one token"),
        ({"chat_template_path": "gone.jinja"}, "Cannot read chat_template_path: .*gone.jinja"),
        ({"chat_template_path": "base"}, "has no chat template"),
        ({"chat_template_path": None, "add_template_tokens": False}, "no effect without chat_template_path"),
        (LORA | {"lora_target_modules": ["lm_head"]}, "move it from lora_target_modules"),
    ],
)
def test_refusals(tmp_path, keys, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dist_pref.UsageError, match=message):
        run(tmp_path, ROWS, **keys() | changes)


def test_a_reference_with_another_token_at_a_new_id_is_refused(tmp_path, keys):
    (tokenizer := tiny.make_tokenizer()).add_tokens(["<other>"])
    with pytest.raises(dist_pref.UsageError, match="numbers its tokens differently"):
        run(tmp_path, ROWS, **keys(), ref_model_name_or_path=tiny.save_model(tmp_path / "ref", tokenizer=tokenizer))


def save_with_untrained_rows(folder, tensor, how, tied=False):
    """Of the special tokens 0, 1 and 2, the first is learnt."""
    base = tiny.save_model(folder, tied=tied)
    weights = load_file(folder / "model.safetensors")
    rows = weights[f"{tensor}.weight"]
    rows[1:3] = 0 if how == "zero" else rows[270] + 1e-3 * torch.randn(2, 64)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return base


# Token 2 is in a prompt and in an answer, but is never scored.
UNTRAINED_ROWS = [
    {"prompt_ids": [2, 9], "chosen_ids": [2, 0, 7, 1], "chosen_mask": [0, 1, 1, 1], "rejected_ids": [8, last]}
    | {"rejected_mask": [1, 1]}
    for last in (1, 5, 6, 1)
]


@pytest.mark.parametrize(
    "tensor, how, tied",
    [("lm_head", "alike", False), ("model.embed_tokens", "zero", False), ("model.embed_tokens", "alike", True)],
)
def test_lora_trains_scored_tokens_that_were_never_learnt(tmp_path, tensor, how, tied):
    base = save_with_untrained_rows(tmp_path / "base", tensor, how, tied)
    config = run(tmp_path, UNTRAINED_ROWS, model_name_or_path=base, **LORA, **SAVING)
    in_peft = {"lora_trainable_token_indices": [1] if tied else {"embed_tokens": [1], "lm_head": [1]}}
    assert_equals_oracle(config.model_copy(update=in_peft), UNTRAINED_ROWS)
    exported = export(tmp_path / "out/checkpoint-2", tmp_path / "exported")
    assert torch.equal(logits(exported), logits(config.output_dir))


def test_untrained_tokens_may_be_left_frozen_and_a_resume_keeps_the_runs_choice(tmp_path):
    given = {"model_name_or_path": save_with_untrained_rows(tmp_path / "base", "lm_head", "alike")} | LORA
    assert_equals_oracle(run(tmp_path, UNTRAINED_ROWS, **given, lora_train_untrained_tokens=False), UNTRAINED_ROWS)
    without = [row | {"chosen_ids": [2, 0, 7, 7], "rejected_ids": [8, 5]} for row in UNTRAINED_ROWS]
    run(tmp_path, without, **given, **SAVING, output_dir=str(tmp_path / "first"))
    resumed = {"resume_from_checkpoint": str(tmp_path / "first/checkpoint-1"), "allow_changed_data": True}
    run(tmp_path, UNTRAINED_ROWS, **given, **resumed, output_dir=str(tmp_path / "again"))
    assert json.loads((tmp_path / "again/adapter_config.json").read_text())["trainable_token_indices"] is None
