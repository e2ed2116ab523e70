"""Formats, tokenising and truncation, as `inspect --json` shows them."""

import json

import pyarrow.parquet
import pytest

import dist_pref
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds"}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def said(speaker, text):
    return {"from": speaker, "value": text}


def rendered(*turns):
    return "".join(f"<turn>{turn['role']}\n{turn['content']}</s>" for turn in turns) + "<turn>assistant\n"


HISTORY = [system("Be kind"), user("Hi"), assistant("Hello"), user("Sum\n1 2")]
WHOLE = {"chosen": [*HISTORY, assistant("3")], "rejected": [*HISTORY, assistant("4")]}
ANSWERS = {"chosen": [assistant("3")], "rejected": [assistant("4")]}
TEXTS = {"chosen": "3", "rejected": "4"}
CHAT_FORMATS = {
    "explicit": {"prompt": HISTORY, **ANSWERS},
    "explicit with text answers": {"prompt": HISTORY, **TEXTS},
    "implicit": WHOLE,
    "implicit with a label": {"prompt": "Hi", **WHOLE},
    "prompt repeated in the answers": {"prompt": HISTORY, **WHOLE},
    "messages": {"messages": HISTORY, "chosen": assistant("3"), "rejected": assistant("4")},
    "sharegpt": {
        "system": "Be kind",
        "conversations": [said("human", "Hi"), said("gpt", "Hello"), said("human", "Sum\n1 2")],
        "chosen": said("gpt", "3"),
        "rejected": said("gpt", "4"),
    },
    "alpaca": {
        "system": "Be kind",
        "history": [["Hi", "Hello"]],
        "instruction": "Sum",
        "input": "1 2",
        "output": "3",
        **TEXTS,
    },
    "openai": {
        "input": {"messages": HISTORY, "tools": []},
        "preferred_output": [assistant("3")],
        "non_preferred_output": [assistant("4")],
    },
}


@pytest.mark.parametrize("name", CHAT_FORMATS)
def test_chat_formats_agree(read, name):
    assert read([CHAT_FORMATS[name]]) == [(rendered(*HISTORY), "3</s>", "4</s>")]


@pytest.mark.parametrize(
    "row", [{"instruction": "Q", "input": "", **TEXTS}, {"question": "Q", **TEXTS}, {"prompt": "Q", **ANSWERS}]
)
def test_one_question(read, row):
    assert read([row]) == [(rendered(user("Q")), "3</s>", "4</s>")]


@pytest.mark.parametrize(
    "row, expected",
    [
        ({"prompt": "Cost: ", "chosen": "12", "rejected": "$12"}, ("<s>Cost:", " 12</s>", " $12</s>")),
        ({"chosen": "Go", "rejected": "Go home"}, ("<s>Go", "</s>", " home</s>")),
        ({"chosen": "I am unhappy", "rejected": "I am unkind"}, ("<s>I am", " unhappy</s>", " unkind</s>")),
        ({"chosen": "天空是蓝色", "rejected": "天空是绿色"}, ("<s>天空是", "蓝色</s>", "绿色</s>")),
        ({"prompt": "<s>Q", "chosen": "A</s>", "rejected": ""}, ("<s>Q", "A</s>", "</s>")),
        (
            {
                "chosen": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: I see",
                "rejected": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: I saw\n\nAssistant: x",
            },
            ("<s>\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " I see</s>", " I saw\n\nAssistant: x</s>"),
        ),
    ],
)
def test_text_is_split_with_nothing_lost_or_doubled(read, row, expected):
    assert read([row]) == [expected]


@pytest.mark.parametrize(
    "tokenizer, text_start, chat_start",
    [
        ({"template": "{{ bos_token }}" + tiny.CHAT_TEMPLATE}, "<s>", "<s>"),
        ({"adds": "<s> $A </s>"}, "<s>", ""),
        ({"adds": "$A", "bos": None}, "", ""),
    ],
)
def test_one_start_token_at_most_and_one_end_token(read, tokenizer, text_start, chat_start):
    tokenizer = tiny.make_tokenizer(**tokenizer)
    assert read([{"prompt": "Q", **TEXTS}], tokenizer) == [(text_start + "Q", "3</s>", "4</s>")]
    chat = {"prompt": [user("Q")], "chosen": "3</s>", "rejected": "4"}
    assert read([chat], tokenizer) == [(chat_start + rendered(user("Q")), "3</s>", "4</s>")]


def test_a_template_that_does_not_end_the_turn(read, tmp_path):
    (tmp_path / "bare.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    assert read([{"prompt": "Q", **ANSWERS}], chat_template_path=str(tmp_path / "bare.jinja")) == [
        ("Q;", "3;</s>", "4;</s>")
    ]


def test_reasoning_is_scored_or_its_removal_is_reported(read, log):
    rows = [
        {"prompt": [user("Q")], "chosen": "<think>so</think>A", "rejected": "<think>no</think>A"},
        {"prompt": [user("Q")], "chosen": "<think>so</think>A", "rejected": "B"},
    ]
    assert [pair[1:] for pair in read(rows)] == [(row["chosen"] + "</s>", row["rejected"] + "</s>") for row in rows]
    assert "to the chat template" not in log.text
    read(rows, tiny.make_tokenizer(template=tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")))
    assert "2 lost part of an answer" in log.text and "1 kept with equal answers" in log.text


def test_reasoning_that_the_generation_prompt_opens_is_closed(read):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    assert read([{"prompt": "Q", **ANSWERS}], tiny.make_tokenizer(template=template)) == [
        (rendered(user("Q")) + "<think>", "\n</think>\n\n3</s>", "\n</think>\n\n4</s>")
    ]


CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = [{"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("Q")], "tools": TOOLS, "chosen": CALLING, "rejected": [assistant("4")]},
        {
            "input": {"messages": [user("Q")], "tools": TOOLS},
            "preferred_output": CALLING,
            "non_preferred_output": [assistant("4")],
        },
        {
            "conversations": [said("human", "Q")],
            "tools": json.dumps(TOOLS),
            "chosen": said("function_call", json.dumps(CALL)),
            "rejected": said("gpt", "4"),
        },
    ],
)
def test_tools(read, row):
    assert read([row]) == [
        (f"<turn>tools\n{json.dumps(TOOLS)}</s>" + rendered(user("Q")), json.dumps(CALL) + "</s>", "4</s>")
    ]


def test_a_rows_template_arguments_override_the_configs(read):
    rows = [{"prompt": "Q", **ANSWERS, "chat_template_kwargs": kwargs} for kwargs in ({"mood": "calm"}, None)]
    tokenizer = tiny.make_tokenizer(template="{{ mood }}" + tiny.CHAT_TEMPLATE)
    assert [pair[0][:4] for pair in read(rows, tokenizer, chat_template_kwargs={"mood": "bold"})] == ["calm", "bold"]


def ids(prompt, chosen, rejected):
    return {
        "prompt_ids": list(range(prompt)),
        "chosen_ids": list(range(100, 100 + chosen)),
        "rejected_ids": list(range(200, 200 + rejected)),
    }


def test_keep_start_cuts_each_answer_by_itself(read, log):
    rows = [ids(2, 2, 1), ids(3, 5, 1), ids(40, 1, 1), ids(5, 1, 1), ids(2, 0, 1), ids(0, 1, 1)]
    assert read(rows, decode=list, max_length=5) == [([0, 1], [100, 101], [200]), ([0, 1, 2], [100, 101], [200])]
    for line in (
        "kept 2 of 6",
        "1 cut to max_length (first: row 2)",
        "2 dropped: the prompt leaves",
        "1 dropped: an answer has no",
        "1 dropped: there is no prompt",
    ):
        assert line in log.text


def test_keep_end_cuts_the_prompt_once_by_the_longer_answer(read, log):
    rows = [ids(40, 1, 3), ids(2, 5, 1)]
    assert read(rows, decode=list, max_length=5, truncation_mode="keep_end") == [([38, 39], [100], [200, 201, 202])]
    assert "1 cut" in log.text and "1 dropped: an answer leaves no room" in log.text


def test_rows_with_no_preference_or_no_shared_prompt_are_counted(read, log):
    rows = [
        {"chosen": WHOLE["chosen"], "rejected": WHOLE["chosen"]},
        {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
        {"chosen": [system("s"), user("a"), assistant("b")], "rejected": [system("s"), user("c"), assistant("d")]},
    ]
    assert read(rows) == [(rendered(*HISTORY), "3</s>", "3</s>")]
    for line in ("1 kept with equal answers", "1 dropped: there is no prompt", "1 dropped: the two sides part"):
        assert line in log.text


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "openai"])
def test_each_tool_call_is_scored_as_written(read, tmp_path, kind):
    arguments = [{"n": 1}, {"day": "2025-03-01"}, *[{"n": 0.3}] * (kind != "parquet")]
    calls = [{"name": "add", "arguments": values} for values in arguments]
    stored = [call | {"arguments": json.dumps(call["arguments"])} if kind == "openai" else call for call in calls]
    rows = [
        {"prompt": "Q", "chosen": [assistant("") | {"tool_calls": [{"function": call}]}], "rejected": "4"}
        for call in stored
    ]
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), rows := tmp_path / "rows.parquet")
    assert [pair[1] for pair in read(rows)] == [json.dumps(call) + "</s>" for call in calls]


def test_unused_columns_are_named(read, log):
    read([{"source": "web", "chosen": "It is Paris", "rejected": "It is Rome"}])
    assert "Columns that are not used: 'source'" in log.text


@pytest.mark.parametrize(
    "row, keys, is_skipped",
    [
        ({"prompt": "Hi"}, {}, True),
        ({"prompt": "Hi"}, {"dataset_columns": {"question": "prompt"}}, False),
        ({"prompt": [user("Hi")]}, {}, False),
        ({"prompt": rendered(user("Hi"))}, {}, False),
    ],
)
def test_the_log_says_if_the_chat_template_is_not_applied(read, log, row, keys, is_skipped):
    ((prompt, *_),) = read([row | TEXTS], **keys)
    assert ("chat template is not applied" in log.text) == ("<turn>" not in prompt) == is_skipped


def test_a_model_without_a_chat_template_gets_no_advice_on_it(read, tmp_path, log):
    model = tiny.save_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(template=None))
    read([{"prompt": "Hi"} | TEXTS], model_name_or_path=model)
    assert "kept 1 of 1 rows" in log.text and "chat template" not in log.text


def test_a_models_file_is_not_taken_for_a_hub_name(read, policy):
    with pytest.raises(dist_pref.UsageError, match=r"^\S+ is a file; name the folder"):
        read([{"prompt": "Hi"} | TEXTS], model_name_or_path=f"{policy['model_name_or_path']}/config.json")


def test_a_sequence_past_the_models_positions_is_cut_or_refused(read, tmp_path, log):
    model = tiny.save_model(tmp_path / "short", "gpt2", n_positions=32)
    assert [*map(len, *read([ids(30, 3, 1)], decode=list, model_name_or_path=model))] == [
        30,
        2,
        1,
    ] and "1 cut" in log.text
    with pytest.raises(dist_pref.UsageError, match="has only 32 positions; set max_length"):
        read([ids(30, 3, 1)], model_name_or_path=model, max_length=None)


@pytest.mark.parametrize(
    "rows, message",
    [
        ([{"prompt": "Q", **TEXTS}, {"prompt": "Q", "chosen": "3"}], "rows.jsonl, row 2: 'rejected' is missing"),
        ([{"prompt": [{"role": "usr", "content": "Q"}], **TEXTS}], "row 1: unknown role 'usr'.*'user'"),
        ([{"prompt": "Q", "chosen": 3, "rejected": 4}], r"'chosen' is 3 \(int\)"),
        ([ids(300, 1, 1)], "row 1: token id 299 is outside the model's vocabulary of 271"),
        ([{"prompt": "Q", "good": "3", "bad": "4"}], "fit no known format"),
        ([{"prompt": "Q", "images": ["a.png"], **TEXTS}], "is not a decoder-only vision-language model"),
        ([{"id": "Q", **TEXTS}], "none of its 1 rows is usable"),
        ([{"prompt": "Q" * 3000, **TEXTS}], "none of its 1 rows is usable.*\n.*max_length"),
        ([], "Cannot read"),
        ("nowhere.jsonl", "There is no file"),
    ],
)
def test_bad_data_is_named(read, rows, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        read(rows)


@pytest.mark.parametrize("template, message", [(None, "no chat template"), ("{{ messages }}", "no place for them")])
def test_a_template_that_cannot_serve_is_refused(read, template, message):
    with pytest.raises(dist_pref.UsageError, match=message):
        read([{"prompt": "Q", "tools": TOOLS, **ANSWERS}], tiny.make_tokenizer(template=template))
