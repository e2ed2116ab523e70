"""What holds for any text and any lengths, on seeded random cases."""

import random

import pytest
import torch

from dist_pref.data.batch.layout import lay_out
from dist_pref.data.example import Example
from dist_pref.kernels.attention.segments import Segments
from tests import tiny

# Among them the tiny tokenizer's merges, which can span the end of a prompt.
PIECES = [
    " ",
    "$",
    "h",
    "G",
    "o",
    "1",
    "2",
    "\n",
    "\r\n",
    "\t",
    "é",
    "天",
    "😀",
    "\u202e",
    "\0",
    '"',
    "\\",
    ",",
    "null",
]
TOKENIZER = tiny.make_tokenizer()
seeds = pytest.mark.parametrize("seed", range(4))


def random_texts(seed, count=100):
    rng = random.Random(seed)
    rows = [["".join(rng.choices(PIECES, k=rng.randint(0, 8))) for _ in range(3)] for _ in range(count)]
    return [row for row in rows if (row[1] + row[2]).strip()]  # the others are dropped


def assert_rejoins(pairs, sequences):
    """Prompt and answer are the tokens of the whole text, and all that differs between the sides is scored."""
    for (prompt, *answers), texts in zip(pairs, sequences, strict=True):
        assert [prompt + answer for answer in answers] == TOKENIZER(texts, add_special_tokens=False)["input_ids"]
        assert all(answer[-1] == TOKENIZER.eos_token_id for answer in answers)


@seeds
def test_plain_text_is_tokenised_whole(read, seed):
    texts = random_texts(seed)
    pairs = read([dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts], decode=list)
    assert_rejoins(pairs, [[f"<s>{prompt}{answer}</s>" for answer in answers] for prompt, *answers in texts])
    for (prompt_ids, *_), (prompt, *_) in zip(pairs, texts, strict=True):
        alone = TOKENIZER.encode(prompt)
        assert prompt_ids in (alone, alone[:-1])


@seeds
def test_an_implicit_prompt_loses_nothing(read, seed):
    texts = [[f"Q {prompt}{answer}" for answer in answers] for prompt, *answers in random_texts(seed)]
    pairs = read([{"chosen": chosen, "rejected": rejected} for chosen, rejected in texts], decode=list)
    assert_rejoins(pairs, [[f"<s>{text}</s>" for text in sides] for sides in texts])


@seeds
def test_only_the_answer_of_a_conversation_is_scored(read, seed):
    texts = random_texts(seed)
    rows = [{"question": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in texts]
    want = [(f"<turn>user\n{prompt}</s><turn>assistant\n", f"{a}</s>", f"{b}</s>") for prompt, a, b in texts]
    assert read(rows) == want


@seeds
@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_truncation_keeps_all_that_fits_and_no_more(read, seed, mode):
    rows, limit = tiny.random_rows(200, longest=12, seed=seed), 5 + 3 * seed
    want = []
    for prompt, *answers in (row.values() for row in rows):
        if mode == "keep_start":
            answers = [(prompt + answer)[:limit][len(prompt) :] for answer in answers]
        while prompt and len(prompt) + max(map(len, answers)) > limit and mode == "keep_end":
            prompt = prompt[1:]
        if prompt and all(answers):
            want.append((prompt, *answers))
    assert read(rows, decode=list, max_length=limit, truncation_mode=mode) == want


def contexts(batch):
    """For each position of the flattened batch, the (token, position) pairs that it attends to."""
    ids = batch.inputs["input_ids"]
    if batch.packed_lengths is None:
        return [list(zip(row[: end + 1], range(end + 1), strict=True)) for row in ids for end in range(len(row))]
    segments = Segments.of(batch.packed_lengths, torch.device("cpu"))
    keys = [(ids[0, index], batch.inputs["position_ids"][0, index]) for index in segments.key_index]
    starts = segments.key_starts.tolist()
    return [
        keys[start : end - back]
        for start, end, queries in zip(starts[:-1], starts[1:], segments.query_lengths, strict=True)
        for back in reversed(range(queries))
    ]


@seeds
@pytest.mark.parametrize("layout", ["shared_prompt", "padded"])
def test_each_scored_token_is_predicted_from_its_own_past_alone(seed, layout):
    for count in range(1, 9):
        pairs = [
            Example(row["prompt_ids"], [row["chosen_ids"], row["rejected_ids"]])
            for row in tiny.random_rows(count, longest=1 + 3 * seed, seed=seed + count)
        ]
        batch = lay_out(pairs, layout)
        seen, longest = contexts(batch), batch.scored_lengths.flat.max()
        got = {
            slot: (seen[at], target) for slot, at, target in zip(batch.slots, batch.sources, batch.targets, strict=True)
        }
        want = {
            (2 * number + side) * longest + index: (
                [(token, place) for place, token in enumerate(pair.prompt_ids + pair.answers[side][:index])],
                target,
            )
            for side in (0, 1)
            for number, pair in enumerate(pairs)
            for index, target in enumerate(pair.answers[side])
        }
        assert got == want and len(batch.slots) == len(want)
        assert layout == "padded" or len(seen) == sum(
            len(ids) for pair in pairs for ids in (pair.prompt_ids, *pair.answers)
        )
