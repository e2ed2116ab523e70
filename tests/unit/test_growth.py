"""Tokenising many turns, huge rows and many rows: the same tokens as the plain way gives, in less time and memory."""

import cProfile
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedTokenizerFast

import dist_pref
from dist_pref.data.example import ChatExample, TextExample
from dist_pref.data.tokenize import chat, workers
from dist_pref.data.tokenize.encoding import CausalEncoding, TokenSettings
from dist_pref.data.tokenize.rows import RowReader
from tests import every_template, tiny
from tests.every_template import TOOLS, result, say, thought
from tests.launching import ROOT
from tests.parity import PLAIN_SGD
from tests.unit.test_templates import KINDS

WORDS = ["Go", "here", "12", "$", '"so"', "caf\u00e9", "a\\b", "two\nlines", "<b>", "nothing", "there"]
ASK = say("user", "Go on.")


def text(rng, words=6):
    return " ".join(rng.choices(WORDS, k=words))


def trace(replies, kinds=("plain",)):
    rng, turns = random.Random(0), []
    for number in range(replies - 1):
        kind, own, given = rng.choice(kinds), text(rng) + "\n" * (number % 9 == 8), text(rng)
        if kind == "call":
            function = {"name": rng.choice(["stock", "price"]), "arguments": {"item": own, "count": number}}
            calls = [{"id": f"call0{number:04}", "type": "function", "function": function}]
            turns += [say("assistant", "", tool_calls=calls), result(given) | {"tool_call_id": calls[0]["id"]}]
        else:
            turns += [say("assistant", own, **thought(text(rng)) if kind == "thought" else {}), say("user", given)]
    return [*turns, say("assistant", "Done.")]


def encoder(tokenizer, stops=()):
    encoding = CausalEncoding(tokenizer, TokenSettings(None, "keep_start", {}, tokenizer.convert_tokens_to_ids(stops)))

    def encode(example):
        notes = set()
        return encoding.encode(example, [], notes).whole, notes

    return encode


@pytest.mark.parametrize("name", [name for name in KINDS if name != "idefics3"])
def test_many_turns_get_the_tokens_that_each_gets_after_its_whole_history(tmp_path, monkeypatch, name):
    encode = encoder(*every_template.save_tokenizer(name, tmp_path))
    has_tools = not name.startswith(("deepseek", "phi", "llama"))
    turns = trace(40, ["plain", "thought", *["call"] * has_tools])
    example = ChatExample([ASK], [turns], {"tools": TOOLS} if has_tools else {})
    quickly = encode(example)
    monkeypatch.setattr(chat, "_FEW_EXCHANGES", 1000)
    assert quickly == encode(example)


@pytest.mark.parametrize(
    "said",
    [
        "{{ m.content }}",
        "{{ loop.index }}: {{ m.content }}",
        "{{ '!' if loop.index > 40 }}{{ m.content }}",
        "{{ m.content | upper }}",
        "{{ m.content[:38] }}",
        "{{ m.content | replace('<b>', '*') }}",
        "{{ m.content | tojson }}",
    ],
)
@pytest.mark.parametrize("rewrites", [False, True])
def test_a_template_may_number_or_change_the_turns(said, rewrites):
    """The oracle is the template at each reply. One that `rewrites` opens only the last reply with a star."""
    if rewrites and "> 40" in said:
        said = said.replace("> 40", "> 5")
    reply = "{{ '*' if loop.last }}" * rewrites + "{{ m.content }}"
    template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", f"{{% if m.role == 'user' %}}{said}{{% else %}}{reply}{{% endif %}}"
    )
    tokenizer, turns = tiny.make_tokenizer(template=template), trace(40)
    got, _ = encoder(tokenizer)(ChatExample([ASK], [turns]))
    want = []
    for count, turn in enumerate(turns, start=1):
        if turn["role"] == "assistant":
            want.append((1, "*" * rewrites + turn["content"] + "</s>"))
        else:
            whole = tokenizer.apply_chat_template([ASK, *turns[:count]], tokenize=False, add_generation_prompt=True)
            want.append((0, whole[whole.rindex("<turn>user") :]))
    runs = itertools.groupby(zip(got.masks[0], got.answers[0], strict=True), lambda each: each[0])
    assert [(is_scored, tokenizer.decode([token for _, token in run])) for is_scored, run in runs] == want


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepended space"])
def test_a_mask_changes_where_the_tokens_leave_those_of_the_text_so_far(kind):
    rng, pieces = random.Random(0), []
    for _ in range(30):
        pieces += [rng.choice(["", " "]) + text(rng, 9) + rng.choice(["", " ", "\n"]), "\n\nHuman: So?\n\nAssistant:"]
    prompt, pieces = "\n\nHuman: Q\n\nAssistant:", pieces[:-1]
    inner = Tokenizer(models.BPE())
    if kind == "prepended space":  # as Llama 2's, whose merges may span words
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
    whole = prompt + "".join(pieces)
    inner.train_from_iterator([whole], trainers.BpeTrainer(vocab_size=70, special_tokens=["</s>"], show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    got, _ = encoder(tokenizer)(TextExample(prompt, ["".join(pieces)]))
    ids, want = tokenizer.encode(whole), []
    for count in range(1, len(pieces) + 1):
        so_far = zip(ids, tokenizer.encode(prompt + "".join(pieces[:count])), strict=False)
        want += [count % 2] * (len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], so_far))) - len(want))
    assert got.prompt_ids + got.answers[0] == [*ids, 0] and got.masks[0] == [*want[len(got.prompt_ids) :], 1]


@pytest.mark.parametrize("name, kind", [("qwen2_5", "plain"), ("qwen3", "plain"), ("qwen3", "call")])
def test_the_work_grows_in_proportion_to_the_turns(tmp_path, name, kind):
    """Counted in function calls, which a template makes for each turn that it renders."""
    encode = encoder(*every_template.save_tokenizer(name, tmp_path))

    def calls(turns):
        example, profile = ChatExample([ASK], [trace(turns, [kind])]), cProfile.Profile()
        profile.runcall(encode, example)
        return sum(entry.callcount for entry in profile.getstats())

    calls(100)  # compiles the template
    assert calls(400) < 5 * calls(100)


LONG = text(random.Random(1), 30_000)


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_a_long_row_is_cut_as_its_whole_tokens_would_be(read, log, mode):
    turns = [say("assistant", "Go"), say("user", LONG), say("assistant", "here")]
    rows = [{"prompt": LONG, "chosen": " 1"}, {"prompt": "Go", "chosen": LONG}, {"prompt": [ASK], "chosen": turns}]
    got = read([row | {"rejected": " 2"} for row in rows], decode=list, max_length=100, truncation_mode=mode)
    encode = tiny.make_tokenizer().encode
    if mode == "keep_end":
        assert [row[0] for row in got] == [encode(LONG)[-97:]]
        assert "1 cut to" in log.text and "2 dropped: an answer leaves no room" in log.text
    else:
        assert got[0][0] + got[0][1] == encode("Go" + LONG)[:100] and got[1][1] == encode("Go</s>")[1:]
        assert "2 cut to" in log.text and "1 dropped: the prompt leaves no room" in log.text


def test_a_huge_row_is_cut_or_refused_within_4_gib(tmp_path, policy):
    file = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"question": "Q", "chosen": "Go here " * 7_500_000, "rejected": "B"}]
    )
    code = f"""
import resource
from dist_pref.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
flags = ["inspect", "--json", "--model_name_or_path", {policy["model_name_or_path"]!r}, "--dataset_name", {file!r}]
assert (main([*flags, "--max_length", "64"]), main([*flags, "--max_length", "none"])) == (0, 2)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-2000:]
    row = json.loads(done.stdout)
    assert len(row["prompt_ids"] + row["chosen_ids"]) == 64
    assert "rows.jsonl, row 1: more than 8,000,000 bytes of its text" in done.stderr


@pytest.mark.parametrize(
    "keys, seconds_alone, helpers",
    [({}, 0.0, 3), ({"streaming": True, "max_steps": 1}, 0.0, 2), ({}, 60.0, 0)],
    ids=["cached", "stream", "little data"],
)
def test_the_nodes_cores_take_over_from_one_process(tmp_path, read, monkeypatch, keys, seconds_alone, helpers):
    rows = [{"prompt": f"{number}:", "chosen": " Go", "rejected": " here"} for number in range(300)]
    readers, real = multiprocessing.Array("i", len(rows)), RowReader.read

    def note_process(self, place, row):
        readers[place.row - 1] = os.getpid()
        return real(self, place, row)

    monkeypatch.setattr(RowReader, "read", note_process)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "none", raising=False)
    monkeypatch.setattr(workers, "_SECONDS_ALONE", seconds_alone, raising=False)
    assert read(rows, **keys) == [(f"<s>{number}:", " Go</s>", " here</s>") for number in range(300)]
    assert len(set(readers) - {os.getpid()}) == helpers
    with pytest.raises(dist_pref.UsageError, match="row 200: 'chosen' is missing"):
        read([*rows[:199], rows[0] | {"chosen": None}, *rows[200:]], **keys)


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


def test_a_list_of_800_answers_costs_no_more_among_pairs_than_alone(tmp_path, model_pair):
    """Through preparation, and the step that holds the list."""
    models, pairs = model_pair(num_hidden_layers=1), tiny.random_rows(1000, longest=3)
    pairs[1]["chosen_ids"] = [5] * 60
    answers = [[number % tiny.VOCAB] for number in range(800)]
    ranked = {"prompt_ids": [1], "completions_ids": answers, "scores": [1] + [0] * 799}

    def train(name, *sources):
        files = [tiny.write_rows(tmp_path / f"{name}{number}.jsonl", rows) for number, rows in enumerate(sources)]
        keys = {"datasets": [{"path": file} for file in files], "output_dir": str(tmp_path / name), "use_cpu": True}
        keys |= {
            "max_steps": 1,
            "per_device_train_batch_size": 64,
            "dataset_num_proc": 1,
            "gradient_checkpointing": False,
        }
        dist_pref.train(dist_pref.Config(**PLAIN_SGD | models | keys))

    def peaks(name, *sources):
        """In bytes: the most that Python and NumPy held at once, and the largest tensor."""
        tracemalloc.start()
        try:
            with LargestTensor() as largest:
                train(name, *sources)
            return np.array([tracemalloc.get_traced_memory()[1], largest.bytes])
        finally:
            tracemalloc.stop()

    train("imports", pairs[:2])
    apart = peaks("list", [ranked], pairs[1:2]) + peaks("pairs", pairs)
    assert (peaks("together", [ranked], pairs) <= apart).all()
