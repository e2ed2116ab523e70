"""Puts conversations through every chat template that TRL ships, and checks the tokens against the template itself.

python -m tests.every_template [NAME ...]
"""

import itertools
import json
import logging
import re
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from unittest import TestCase

import datasets
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

import dist_pref
from dist_pref.cli.inspect import inspect_lines
from tests import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# By the start of a template's name: the tokens at which its models stop, their end token first.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["<eos>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}
_MARKER = re.compile(r"<[^<>\s'\"{}=]{2,40}>|\[/?[A-Z_]{4,}\]")
_ITEM = {"type": "object", "properties": {"item": {"type": "string", "description": "Which"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Looks up", "parameters": _ITEM}}]


def say(role, content, **others):
    return {"role": role, "content": content, **others}


def call(*items, **others):
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
        for n, item in enumerate(items)
    ]
    return say("assistant", "", tool_calls=calls, **others)


def result(text, number=0):
    return say("tool", text, tool_call_id=f"call0000{number}", name="stock")


def thought(text):
    return dict.fromkeys(("reasoning_content", "thinking"), text)


# A prompt and its chosen answer. Words that start with Own are the model's to write in the answer, and with Given not.
ASK, REPLY = say("user", "GivenQuestion"), say("assistant", "OwnReply")
EARLIER = [say("user", "GivenFirst"), say("assistant", "GivenSecond")]
CONVERSATIONS = {
    "plain": ([ASK], [REPLY]),
    "system": ([say("system", "GivenRule"), *EARLIER, ASK], [REPLY]),
    "several turns": ([ASK], [say("assistant", "OwnStart"), say("user", "GivenMore"), REPLY]),
    "prefill": ([ASK, say("assistant", "GivenStart:")], [REPLY]),
    "reasoning": ([ASK], [REPLY | thought("OwnThought")]),
    "reasoning in the text": ([ASK], [say("assistant", "<think>\nOwnThought\n</think>\n\nOwnReply")]),
    "earlier reasoning": ([ASK, call("GivenItem", **thought("GivenThought")), result("GivenResult")], [REPLY]),
    "reasoning in turns": (
        [ASK],
        [say("assistant", "OwnStart", **thought("OwnThought")), say("user", "GivenMore"), REPLY | thought("OwnAgain")],
    ),
    "call": ([ASK], [call("OwnItem")]),
    "result": ([ASK], [call("OwnItem", **thought("OwnThought")), result("GivenResult"), REPLY]),
    "parallel calls": ([ASK], [call("OwnItem", "OwnOther"), result("GivenResult"), result("GivenOther", 1), REPLY]),
}


def save_tokenizer(name, folder):
    """Bytes, and the template's markers. Returns it, and its stop tokens."""
    template = (FOLDER / f"{name}.jinja").read_text()
    stops = next(tokens for start, tokens in STOPS.items() if name.startswith(start))
    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({"<s>", *stops, *_MARKER.findall(template)}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=stops[0], chat_template=template
    )
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2**16).save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops)).save_pretrained(folder)
    return tokenizer, stops


def verdict(folder, tokenizer, stops, prompt, answer):
    """ "right", "counted" if it is right but for a loss that a warning counts, or "refused". Anything else raises."""
    tools = TOOLS if any("tool_calls" in turn for turn in prompt + answer) else None
    row = {"prompt": prompt, "chosen": answer, "rejected": [say("assistant", "No")], "tools": tools}
    config = dist_pref.Config(
        model_name_or_path=str(folder), dataset_name=tiny.write_rows(folder / "rows.jsonl", [row])
    )
    try:
        with TestCase().assertLogs("dist_pref.data.report", logging.INFO) as log:
            (got,) = map(json.loads, inspect_lines(config, as_json=True))
    except dist_pref.UsageError as error:
        assert "chat template" in str(error), error
        return "refused"

    def render(turns, **keys):
        return tokenizer.apply_chat_template(turns, tools=tools, tokenize=False, **keys)

    report, given = "".join(log.output), tokenizer.decode(got["prompt_ids"])
    mask = got.get("chosen_mask", [1] * len(got["chosen_ids"]))
    runs = [
        (is_scored, tokenizer.decode([token for token, _ in run]))
        for is_scored, run in itertools.groupby(zip(got["chosen_ids"], mask, strict=True), lambda each: each[1])
    ]
    scored, whole = [text for is_scored, text in runs if is_scored], given + "".join(text for _, text in runs)
    is_prefill = prompt[-1]["role"] == "assistant"
    assert given == render(prompt, **{"continue_final_message" if is_prefill else "add_generation_prompt": True}), given
    assert not is_prefill or scored[0].startswith("OwnReply"), scored

    # Each reply is scored up to the token that stops it. Nothing else is.
    assert len(scored) == sum(turn["role"] == "assistant" for turn in answer), runs
    for text in scored:
        assert text.rstrip().endswith(tuple(stops)) and sum(map(text.count, stops)) == 1 and "Given" not in text, runs
    for turns, note in ((prompt, "lost part of the prompt"), (answer, "lost part of an answer")):
        words = set(re.findall(r"(?:Own|Given)[A-Za-z]+", json.dumps(turns)))
        assert all(whole.count(word) <= 1 for word in words), whole
        lost = [word for word in words if word not in ("".join(scored) if "Own" in word else whole)]
        assert bool(lost) == (note in report) or "stock" not in given, (lost, report, runs)
        assert not lost or note in report, (lost, report, runs)
    # The reply is not left within a block of reasoning.
    before_reply = whole.partition("OwnReply")[0].rpartition("GivenQuestion")[2]
    assert "OwnReply" not in whole or before_reply.rfind("<think>") <= before_reply.rfind("</think>"), whole

    # A later reply follows the text that it would at inference, or at least its last turn, framing included.
    text = given
    replies = [index for index, turn in enumerate(answer) if turn["role"] == "assistant"]
    for index, (_, reply), (_, between) in zip(replies[1:], runs[::2], runs[1::2], strict=False):
        text, at_inference = text + reply + between, render(prompt + answer[:index], add_generation_prompt=True)
        if "earlier turns" in report:
            assert at_inference.endswith(between) and reply != between, (at_inference, runs)
        else:
            assert text == at_inference, (at_inference, runs)
    # Where the template only appends, the text is the template's own.
    if not is_prefill and "earlier turns" not in report and (own := render(prompt + answer)).startswith(text):
        assert own.startswith(whole) or whole.startswith(own), (own, runs)
    return "counted" if "lost part" in report or "earlier turns" in report else "right"


def verdicts(name, folder):
    tokenizer, stops = save_tokenizer(name, folder)
    for kind, conversation in CONVERSATIONS.items():
        try:
            yield kind, verdict(folder, tokenizer, stops, *conversation)
        except AssertionError as error:
            yield kind, f"WRONG: {error!s:.900}"


if __name__ == "__main__":
    datasets.disable_progress_bars()
    names, counts = sys.argv[1:] or sorted(file.stem for file in FOLDER.glob("*.jinja")), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        datasets.config.HF_DATASETS_CACHE = scratch
        for name in names:
            for kind, found in verdicts(name, Path(scratch, name)):
                counts[kind, found.partition(":")[0]] += 1
                if found.startswith("WRONG"):
                    print(f"{name}, {kind}: {found}")
    print(f"{len(names)} templates\n| Conversation | Right | Counted | Refused | Wrong |\n|---|--:|--:|--:|--:|")
    for kind in CONVERSATIONS:
        print(
            f"| {kind} | {' | '.join(str(counts[kind, each]) for each in ('right', 'counted', 'refused', 'WRONG'))} |"
        )
    sys.exit(any(found == "WRONG" for _, found in counts))
