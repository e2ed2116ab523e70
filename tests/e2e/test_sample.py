"""`sample` writes the model's own answers as ranked lists, and never loses or repeats a row."""

import datetime
import json
import re
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from datasets import Dataset

import dist_pref
from dist_pref.cli.inspect import inspect_lines
from dist_pref.cli.main import main
from tests import oracle, sampling, tiny
from tests.launching import finish, fork
from tests.parity import DEVICES
from tests.sampling import QUESTIONS, STOPS, greedy, read_rows, sample

TOKENIZER = tiny.make_tokenizer()
GREEDY = {"temperature": 0, "num_generations": 1}
USER = [{"role": "user", "content": "Hi"}]
REPLY = [{"role": "assistant", "content": "Yes"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its own generation settings must have no effect."""
    folder = tmp_path_factory.mktemp("model")
    return {"model_name_or_path": sampling.save_model(folder, do_sample=True, top_k=1, repetition_penalty=9.0)}


@pytest.mark.parametrize("device", DEVICES)
def test_a_padded_batch_gives_each_prompts_own_answer(tmp_path, model, device):
    """It is an adapter. The longest prompts have less room, or none."""
    adapter = tiny.save_adapter(tmp_path / "adapter", model["model_name_or_path"])
    prompts = [row["prompt_ids"] for row in tiny.random_rows(12)]
    keys = GREEDY | {"model_name_or_path": adapter, "max_length": 12, "use_cpu": device == "cpu", "bf16": False}
    rows = sample(tmp_path, [{"prompt_ids": ids} for ids in prompts], **keys)
    kept, adapted = [ids for ids in prompts if len(ids) < 12], oracle.load(adapter)
    want = [greedy(adapted, ids, min(6, 12 - len(ids))) for ids in kept]
    assert [(row["prompt_ids"], row["completions_ids"]) for row in rows] == [
        (ids, [answer]) for ids, answer in zip(kept, want, strict=True)
    ]
    marks = [row["unfinished"][0] for row in rows]
    assert marks == [answer[-1] not in STOPS for answer in want] and len(set(marks)) == 2


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_padding_changes_no_answer_of_an_encoder_decoder_or_with_learned_positions(tmp_path, model_pair, kind):
    keys = GREEDY | {"model": oracle.load(model_pair(kind)["model_name_or_path"])}
    for name, weight in keys["model"].named_parameters():
        if "encoder_attn.out_proj" in name:  # or the decoder would only repeat its first token
            weight.data *= 100
    prompts = [{"prompt_ids": row["prompt_ids"]} for row in tiny.random_rows(4)]
    alone = sample(tmp_path, prompts, **keys, generation_batch_size=1, name="alone.jsonl")
    assert sample(tmp_path, prompts, **keys) == alone and len({str(row["completions_ids"]) for row in alone}) > 1


def test_tokens_are_drawn_from_the_models_distribution(tmp_path, model):
    keys = {"num_generations": 4000, "max_new_tokens": 1, "temperature": 1.5, "top_p": 0.9}
    (row,) = sample(tmp_path, [{"prompt_ids": [5, 6]}], **model, **keys)
    logits = oracle.load(model["model_name_or_path"])(torch.tensor([[5, 6]])).logits[0, -1].detach()
    chances, tokens = (logits / 1.5).softmax(0).sort(descending=True)
    chances = chances[chances.cumsum(0) - chances < 0.9]
    counts = Counter(ids[0] for ids in row["completions_ids"])
    drawn = torch.tensor([counts[token] for token in tokens[: len(chances)].tolist()])
    assert drawn.sum() == 4000 and len(counts) > 100
    assert (drawn.cumsum(0) / 4000 - chances.cumsum(0) / chances.sum()).abs().max() < 0.03


@pytest.mark.parametrize(
    "rows, prompt",
    [
        ([{"prompt": "Go"}], "<s>Go"),
        (
            [{"instruction": "Hi", "system": "S", "label": "7"}],
            "<turn>system\nS</s><turn>user\nHi</s><turn>assistant\n",
        ),
        ([{"messages": USER + REPLY}, {"messages": USER}], "<turn>user\nHi</s><turn>assistant\n"),
        (
            [{"chosen": USER + REPLY, "rejected": [*USER, REPLY[0] | {"content": "No"}], "tools": [{"a": 1}]}],
            '<turn>tools\n[{"a": 1}]</s><turn>user\nHi</s><turn>assistant\n',
        ),
    ],
    ids=["text", "Alpaca", "conversations", "pair"],
)
def test_training_reads_the_prompt_that_was_answered(tmp_path, policy, rows, prompt):
    seen = []

    def reward(completion_ids, **_):
        seen.extend(completion_ids)
        return range(len(completion_ids))

    sample(tmp_path, rows, **policy, **GREEDY, reward=reward, name="greedy.jsonl")
    ids = TOKENIZER.encode(prompt, add_special_tokens=False)
    assert seen == [greedy(oracle.load(policy["model_name_or_path"]), ids, 6, [1])] * len(rows)

    written = sample(tmp_path, rows, **policy, reward=reward)
    config = dist_pref.Config(**policy, dataset_name=str(tmp_path / "answers.jsonl"))
    for row, read in zip(written, map(json.loads, inspect_lines(config, as_json=True)), strict=True):
        texts = [each if isinstance(each, str) else each[0]["content"] for each in row["completions"]]
        assert read["prompt_ids"] == ids and row["unfinished"] == [True, True]
        assert [TOKENIZER.decode(read[side]) for side in ("rejected_ids", "chosen_ids")] == texts


def test_reasoning_that_the_template_opens_is_trained_as_it_was_written(tmp_path):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    keys = {"model_name_or_path": tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template=template))}
    (row,) = sample(tmp_path, QUESTIONS[:1], **keys, reward=lambda **_: [1, 0])
    (read,) = inspect_lines(dist_pref.Config(**keys, dataset_name=str(tmp_path / "answers.jsonl")), as_json=True)
    prompt, chosen, _ = map(TOKENIZER.decode, json.loads(read).values())
    assert prompt.endswith("<think>\n") and "<think>\n" + chosen == row["completions"][0][0]["content"]


def test_a_reward_function_gets_trls_arguments(tmp_path, model, log):
    calls = []

    async def reward(prompts, completions, wanted, day, **_):
        calls.append((prompts, completions, day))
        return [None if place == 1 else 10 * number + place % 3 for place, number in enumerate(wanted)]

    day = datetime.date(2025, 3, 1)
    Dataset.from_list([row | {"day": day} for row in QUESTIONS[:2]]).to_parquet(tmp_path / "rows.parquet")
    rows = sample(tmp_path, [], **model, dataset_name=str(tmp_path / "rows.parquet"), num_generations=3, reward=reward)
    ((prompts, completions, days),) = calls
    assert prompts == [[{"role": "user", "content": row["question"]}] for row in QUESTIONS[:2] for _ in range(3)]
    assert [each for row in rows for each in row["completions"]] == completions[:1] + completions[2:]
    assert [(row["scores"], row["wanted"], row["day"]) for row in rows] == [
        ([0, 2], 0, "2025-03-01"),
        ([10, 11, 12], 1, "2025-03-01"),
    ]
    assert days == [day] * 6 and "1 more answers were left out" in log.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_reward_model_scores_each_answer_through_its_own_template(tmp_path, model, device, log):
    """The last prompt is too long for the reward model alone. A GPU computes in bf16."""
    tokenizer = tiny.make_tokenizer(template="Judge:" + tiny.CHAT_TEMPLATE)
    base = tiny.save_model(tmp_path / "base", "gpt2", tokenizer=tokenizer, n_positions=80)
    name = tiny.save_classifier(tmp_path / "reward", base)
    keys = model | {"reward": name, "use_cpu": device == "cpu"}
    *rows, too_long = sample(tmp_path, [*QUESTIONS[:3], {"question": "Why? " * 16, "wanted": 0}], **keys)
    for row in rows:
        chats = tokenizer.apply_chat_template([row["prompt"] + answer for answer in row["completions"]])["input_ids"]
        want = [oracle.reward_of(oracle.load(name), ids).item() for ids in chats]
        assert len(want) == 2 and row["scores"] == pytest.approx(want, abs=1e-5 if device == "cpu" else 0.05)
    assert too_long["completions"] == too_long["scores"] == [] and "2 more answers were left out" in log.text
    with pytest.raises(dist_pref.UsageError, match="row 1: a reward model needs the prompt as text"):
        sample(tmp_path, [{"prompt_ids": [5, 6]}], **keys, name="ids.jsonl")


def test_mapped_columns_are_read_and_an_earlier_lists_answers_ignored(tmp_path, policy):
    rows = [{"problem": "Hi", "trust": 0.5, "completions": ["Only one"], "sample_id": "old"}]
    (row,) = sample(tmp_path, rows, **policy, dataset_columns={"question": "problem", "weight": "trust"})
    assert (row["prompt"], row["weight"], len(row["completions"])) == (USER, 0.5, 2) and row["sample_id"] != "old"


def test_answers_without_scores_are_not_trained_on_in_their_order(tmp_path, model):
    loaded, data = oracle.load(model["model_name_or_path"]), Dataset.from_list(QUESTIONS[:2])
    file = str(tmp_path / "answers.jsonl")
    summary = dist_pref.sample(model=loaded, dataset=data, output_path=file, max_new_tokens=3, use_cpu=True)
    assert (summary["rows"], summary["answers"]) == (2, 16)
    with pytest.raises(dist_pref.UsageError, match=r"'scores' is missing.*only if it has a reward"):
        list(inspect_lines(dist_pref.Config(**model, dataset_name=file), as_json=True))


def test_a_file_that_was_cut_anywhere_is_completed(tmp_path, model):
    keys = model | {"generation_batch_size": 4, "reward": "tests.sampling:length"}
    assert [row["wanted"] for row in sample(tmp_path, QUESTIONS, **keys)] == list(range(7))
    whole = (file := tmp_path / "answers.jsonl").read_bytes()
    three_rows = len(b"".join(whole.splitlines(True)[:3]))
    for size in (5, three_rows, three_rows + 40, len(whole) - 1, len(whole)):
        file.write_bytes(whole[:size])
        sample(tmp_path, QUESTIONS, **keys)
        assert file.read_bytes() == whole
    assert sample(tmp_path, QUESTIONS, **keys, seed=1, name="other.jsonl")[0]["scores"] != read_rows(file)[0]["scores"]


def test_a_file_of_another_job_is_left_alone(tmp_path, model, policy, model_pair):
    sample(tmp_path, QUESTIONS[:2], **policy)
    before = (tmp_path / "answers.jsonl").read_bytes()
    other_model = {"model_name_or_path": model_pair()["ref_model_name_or_path"]}
    for rows, keys in [
        (QUESTIONS[:1], {}),
        (QUESTIONS[1:3], {}),
        (QUESTIONS, {"top_p": 0.5}),
        (QUESTIONS, other_model),
    ]:
        with pytest.raises(dist_pref.UsageError, match="is not what this job would write"):
            sample(tmp_path, rows, **policy | keys)
    assert (tmp_path / "answers.jsonl").read_bytes() == before
    (tmp_path / "mine.jsonl").write_text("{}")
    with pytest.raises(dist_pref.UsageError, match="Line 1 of"):
        sample(tmp_path, QUESTIONS, **policy, name="mine.jsonl")
    assert (tmp_path / "mine.jsonl").read_text() == "{}"


@pytest.mark.parametrize(
    "rows, keys, message",
    [
        ([{"problem": "Hi"}], {}, r"row 1: none of the columns \['problem'\] is known to hold the prompt"),
        ([{"question": "Hi \ud83d"}], {}, "row 1: it holds half of a surrogate pair"),
        (QUESTIONS, {"temperature": 0}, "set num_generations to 1"),
        (QUESTIONS, {"reward": "tests.sampling:absent"}, "Give module:function"),
        (QUESTIONS, {"test_split_size": 2}, "would hold out other prompts in each round"),
        (QUESTIONS, {"task": "reward"}, "A reward model cannot generate"),
        (QUESTIONS, {"reward": lambda **_: [1.0]}, "for 14 completions"),
        (QUESTIONS, {"reward": lambda completions: []}, r"take the others as \*\*columns"),
        (QUESTIONS, {"server_url": "http://me:secret@localhost/v1"}, "must not hold a password"),
        (QUESTIONS, {"server_url": ""}, "server_url is ''"),
    ],
)
def test_bad_input_is_refused(tmp_path, policy, rows, keys, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        sample(tmp_path, rows, **policy, **keys)


def test_an_error_within_the_reward_function_keeps_its_traceback(tmp_path, policy):
    with pytest.raises(TypeError, match="has no len"):
        sample(tmp_path, QUESTIONS, **policy, reward=lambda **_: len(1))


def by_place(completions, **_):
    return range(len(completions))


def test_with_the_logged_flags_a_recipe_trains_on_all_its_samples(tmp_path, policy, log):
    rows = [{"problem": question, "chosen": "Yes", "rejected": "No"} for question in "abcdef"]
    data, file, recipe = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl", tmp_path / "run.yaml"
    keys = policy | {
        "dataset_name": data,
        "dataset_train_split": "train[2:]",
        "dataset_columns": {"question": "problem"},
    }
    keys |= {"eval_dataset_name": data, "dataset_test_split": "train[:2]", "output_dir": str(tmp_path / "run")}
    dist_pref.sample(dist_pref.Config(**keys), output_path=str(file), max_new_tokens=3, reward=by_place)
    recipe.write_text(json.dumps(keys | {"max_steps": 1, "use_cpu": True}))
    flags = re.search("also give: (.*)", log.text)[1].split()
    assert main(["train", str(recipe), "--dataset_name", str(file), *flags]) == 0
    assert f"{file}: kept 4 of 4 rows" in log.text and f"{data} (train[:2]): kept 2 of 2 rows" in log.text
    assert "name the held-out data" not in log.text


def test_a_misspelt_column_that_was_added_to_the_samples_is_refused(tmp_path, policy):
    rows = [{"problem": "Hi", "problem_id": 7}]
    (row,) = sample(tmp_path, rows, **policy, dataset_columns={"question": "problem"}, reward=by_place)
    edited = [[{"role": "assistant", "content": text}] for text in ("Bad", "Good")]
    file = tiny.write_rows(tmp_path / "edited.jsonl", [row | {"edited": edited}])

    def inspected(column):
        columns = {"question": "problem", "completions": column}
        config = dist_pref.Config(**policy, dataset_name=file, dataset_columns=columns)
        return "".join(inspect_lines(config, as_json=False))

    assert "Good" in inspected("edited")
    with pytest.raises(dist_pref.UsageError, match=r"names 'editd'.*Did you mean 'edited'"):
        inspected("editd")


def test_a_held_out_slice_that_would_move_to_the_samples_gets_a_warning(tmp_path, policy, log):
    sample(tmp_path, QUESTIONS, **policy, dataset_train_split="train[2:]", dataset_test_split="train[:2]")
    assert "name the held-out data in eval_dataset_name" in log.text


def test_plain_text_samples_get_no_advice_to_change_their_prompts(tmp_path, policy, log):
    sample(tmp_path, [{"prompt": "Hi"}], **policy, reward=by_place, name="out.jsonl")
    assert log.text.count("chat template is not applied") == 1
    list(inspect_lines(dist_pref.Config(**policy, dataset_name=str(tmp_path / "out.jsonl")), as_json=True))
    assert log.text.count("chat template is not applied") == 1


def sample_on_rank(**keys):
    return dist_pref.sample(**keys)


@pytest.mark.second_tier
def test_two_ranks_finish_a_killed_job_as_one_process_would(tmp_path, model, two_ranks, capsys):
    keys = model | {"dataset_name": tiny.write_rows(tmp_path / "prompts.jsonl", QUESTIONS), "use_cpu": True}
    keys |= {"num_generations": 2, "generation_batch_size": 4, "reward": "tests.sampling:length_or_kill"}
    words = ["sample", *(f"--{key}={value}" for key, value in keys.items()), "--output_path"]
    assert main([*words, str(tmp_path / "unbroken.jsonl")]) == 0
    assert json.loads(capsys.readouterr().out)["answers"] == 14

    file = str(tmp_path / "killed.jsonl")
    assert finish(fork(["-m", "dist_pref", *words, file], KILL_AT=3)).returncode == -signal.SIGKILL
    assert len(read_rows(file)) == 2
    first, second = two_ranks["cpu"].run(f"{__name__}:sample_on_rank", **keys, output_path=file)
    assert first["rows"] == second["rows"] == 7, first
    assert Path(file).read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


@pytest.mark.second_tier
def test_each_rank_scores_with_its_own_reward_model(tmp_path, model, reward_model, two_ranks, request):
    """Three batches leave one rank idle at the end."""
    # The scores' last bits depend on the number of threads, and a rank has only one.
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)
    keys = model | {"reward": reward_model["model_name_or_path"], "generation_batch_size": 6, "use_cpu": True}
    keys |= {"num_generations": 2, "max_new_tokens": 6}
    want, file = sample(tmp_path, QUESTIONS, **keys), str(tmp_path / "two.jsonl")
    keys |= {"dataset_name": str(tmp_path / "prompts.jsonl"), "output_path": file}
    first, _ = two_ranks["cpu"].run(f"{__name__}:sample_on_rank", **keys)
    assert first["answers"] == 14 and read_rows(file) == want, first
