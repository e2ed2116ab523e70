"""The step's planner, on lengths alone."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from dist_pref import Config
from dist_pref.common.ragged import Ragged
from dist_pref.data.batch.planner import Capacity, Planner, PlannerCosts
from dist_pref.data.lengths import Lengths
from dist_pref.models.sizes import Sizes
from dist_pref.training.setup.start import read_training_data
from tests import tiny, tiny_vision

# Time is then proportional to tokens.
BY_TOKENS = PlannerCosts(scored_token=0, attended_key=0, launch=0)


def as_lengths(rows):
    """Each row is its prompt's length, and then its answers'."""
    return Lengths(np.array([row[0] for row in rows]), Ragged.of([row[1:] for row in rows]))


def heavy_tailed(count, seed=0, medians=(150, 230, 230), sigma=0.9):
    return (np.random.default_rng(seed).lognormal(np.log(medians), sigma, (count, 3)).astype(int) + 1).tolist()


def pieces(batch, rank, rows):
    """What a rank runs: for each entry, the row's index and the indices of the answers."""
    is_run = iter(batch.is_run[rank]) if batch.is_run else itertools.repeat(True)
    return [(row, [each for each in range(len(rows[row]) - 1) if next(is_run)]) for row in batch.parts[rank]]


def tokens(batch, rank, rows, layout="shared_prompt"):
    own = [(rows[row][0], [rows[row][1 + each] for each in answers]) for row, answers in pieces(batch, rank, rows)]
    if layout == "shared_prompt":
        return sum(prompt + sum(answers) for prompt, answers in own)
    sequences = [(prompt, answer) for prompt, answers in own for answer in answers if answer]
    if layout == "padded":
        return len(sequences) * max(map(sum, sequences), default=0)
    prompts, answers = (max((each[side] for each in sequences), default=0) for side in (0, 1))
    return len(own) * prompts + len(sequences) * answers


def loads(plan, rows, layout="shared_prompt"):
    return np.array([[tokens(batch, rank, rows, layout) for rank in range(len(batch.parts))] for batch in plan])


def plan_of(planner, rows, ranks, costs=BY_TOKENS, layout="shared_prompt", **keys):
    return planner.plan(np.arange(len(rows)), as_lengths(rows), ranks, layout, costs, **keys)


def busy(plan, rows):
    """A prompt that runs twice counts once."""
    return sum(map(sum, rows)) / len(plan[0].parts) / loads(plan, rows).max(1).sum()


@pytest.mark.parametrize("seed", range(4))
def test_every_answer_runs_once_and_no_cap_is_passed(seed):
    rng, seen = np.random.default_rng(seed), Counter()
    for case in range(150):
        rows, ranks = heavy_tailed(rng.integers(1, 50), [seed, case]), int(rng.integers(1, 7))
        for row in rows if case % 3 == 0 else ():  # lists and lone answers
            row[2:] = [[0], row[2:], [*row[2:], 9, 70]][rng.integers(3)]
        layout = ["shared_prompt", "padded", "encoder_decoder"][rng.choice(3, p=[0.7, 0.2, 0.1])]
        groups, images = rng.random() < 0.3, rng.random() < 0.1
        recipe = int(rng.integers(1, 5)), int(rng.integers(1, 9))
        largest_row = loads(plan_of(Planner(1, regroups=False), rows, 1, layout=layout), rows, layout).max()
        largest_written = loads(plan_of(Planner(*recipe, regroups=False), rows, ranks), rows, layout).max()
        cap = int(largest_row + rng.integers(2000)) if rng.random() < 0.4 else None
        is_predicted = layout == "shared_prompt" and not images and rng.random() < 0.6
        capacity = Capacity(int(rng.integers(8000)), *rng.integers(8000, size=2)) if is_predicted else None
        planner = Planner(*recipe, max_tokens=cap, keeps_groups=groups, splits_rows=True)

        plan = plan_of(planner, rows, ranks, PlannerCosts(capacity, launch=100), layout, images=images)

        ran = [
            (row, answer, number)
            for number, batch in enumerate(plan)
            for rank in range(ranks)
            for row, answers in pieces(batch, rank, rows)
            for answer in answers
        ]
        wanted = [(row, answer) for row, each in enumerate(rows) for answer in range(len(each) - 1)]
        assert sorted(each[:2] for each in ran) == wanted
        assert len({(row, number) for row, _, number in ran}) == len(rows), "a row's answers are in one micro-batch"
        assert loads(plan, rows, layout).max() <= (cap or np.inf)
        if capacity or not cap:
            assert loads(plan, rows, layout).max() <= max(largest_written, capacity.tokens if capacity else 0)
        group_size, step_size = recipe[0] * ranks, recipe[0] * recipe[1] * ranks
        assert all(len(set(batch.rows // step_size)) == 1 for batch in plan)
        if groups and largest_written <= (cap or np.inf):
            assert len({(row // group_size, number) for row, _, number in ran}) == -(-len(rows) // group_size)
        places = Counter(group for group, _ in {(row // group_size, number) for row, _, number in ran})
        divided = [batch for batch in plan if groups and any(places[group] > 1 for group in batch.rows // group_size)]
        assert all(len(set(batch.rows // group_size)) == 1 for batch in divided), "a part of a group runs alone"
        if images and not cap:
            assert max(len(part) for batch in plan for part in batch.parts) <= recipe[0]
        split = {row for batch in plan for row, count in Counter(np.concatenate(batch.parts)).items() if count > 1}
        is_merged = len(plan) < -(-len(rows) // group_size)
        seen.update(split=bool(split), lists=any(len(rows[row]) > 3 for row in split), merged=is_merged)
        seen.update(merged_groups=groups and is_merged, divided_groups=bool(divided))
    assert seen["split"] > 5 and seen["merged"] > 20 and min(seen.values()) > 1


@pytest.mark.parametrize("recipe", [(1, 16), (2, 8), (16, 1)])
def test_the_recipes_batch_size_does_not_change_a_plan(recipe):
    (batch,) = plan_of(Planner(*recipe), heavy_tailed(16), 1, PlannerCosts(Capacity(30000)))
    assert batch.parts[0].tolist() == list(range(16))


@pytest.mark.parametrize("round_of_gathers, micro_batches", [(0, 4), (5000, 1)])
def test_a_step_is_split_if_that_saves_more_recomputing_than_it_costs(round_of_gathers, micro_batches):
    costs = PlannerCosts(Capacity(30000, 5000, 4000), micro_batch=256 + round_of_gathers)
    assert len(plan_of(Planner(16), [[200, 400, 400]] * 16, 1, costs)) == micro_batches


@pytest.mark.parametrize("keeps_groups", [False, True])
@pytest.mark.parametrize(
    "weights, gradients, largest",
    [(0.5, 0, 8000), (0.8, 0, 1000), (0.8, 0.3, 8000), (1.1, 0, 8000)],
    ids=["it-fits", "only-less-fits", "gradients-would-not-fit", "nothing-fits"],
)
def test_the_recipes_micro_batch_is_split_if_only_that_can_make_it_fit(weights, gradients, largest, keeps_groups):
    rows = [[200, 400, 400]] * 8
    capacity = Capacity(0, fullness=lambda tokens, accumulates: weights + tokens / 40000 + gradients * accumulates)
    plan = plan_of(Planner(8, keeps_groups=keeps_groups), rows, 1, PlannerCosts(capacity))
    assert loads(plan, rows).max() == largest


@pytest.mark.parametrize("keeps_groups", [False, True])
@pytest.mark.parametrize("cap, largest", [(4000, 4000), (6000, 1000)], ids=["it-fits", "it-does-not-fit"])
def test_a_recipe_that_is_too_large_runs_at_its_cap_on_tokens_if_that_fits(cap, largest, keeps_groups):
    rows, capacity = [[200, 400, 400]] * 8, Capacity(0, fullness=lambda tokens, accumulates: 0.8 + tokens / 40000)
    plan = plan_of(Planner(8, max_tokens=cap, keeps_groups=keeps_groups), rows, 1, PlannerCosts(capacity))
    assert loads(plan, rows).max() == largest


@pytest.mark.parametrize("ranks, rows_each", [(8, 4), (8, 16), (64, 8)])
def test_ranks_get_equal_work(ranks, rows_each):
    rows = np.minimum(heavy_tailed(20 * ranks * rows_each), 1000).tolist()
    planned = plan_of(Planner(1, rows_each), rows, ranks, BY_TOKENS._replace(capacity=Capacity(16000)))
    assert busy(planned, rows) > 0.95 and busy(plan_of(Planner(1, regroups=False), rows, ranks), rows) < 0.6


def test_long_answers_run_apart_where_each_rank_has_one_row():
    rows = heavy_tailed(800, medians=(200, 5000, 5000), sigma=0.5)
    whole, apart = (plan_of(Planner(1, splits_rows=splits), rows, 8) for splits in (False, True))
    assert busy(whole, rows) < 0.7 and busy(apart, rows) > 0.8


def test_a_long_lists_answers_run_apart_and_share_prompts_where_they_can():
    rows = [[100, *[1000] * 12]]
    (batch,) = plan_of(Planner(1, splits_rows=True), rows, 4)
    assert loads([batch], rows).tolist() == [[3100] * 4]


def test_rows_are_swapped_where_dealing_the_longest_first_leaves_a_rank_behind():
    rows = [[1000 * size - 2, 1, 1] for size in (5, 5, 4, 4, 3, 3, 3)]
    assert loads(plan_of(Planner(3), rows, 3), rows).tolist() == [[9000] * 3]


@pytest.mark.parametrize("ranks, rows_each, share_of_bound", [(8, 1, 0.96), (128, 1, 0.99), (32, 4, 0.96)])
def test_a_step_of_long_answers_takes_little_more_than_it_must(ranks, rows_each, share_of_bound):
    """No plan is faster than a rank's even share, or than the longest answer with its prompt."""
    costs, bounds, times = PlannerCosts(Capacity(32768, 12000, 12000), 0.08, 8e-5, micro_batch=2304), [], []
    for step in range(10):
        rows = np.minimum(heavy_tailed(ranks * rows_each, step, (200, 5000, 5000), sigma=0.6), 14000).tolist()
        alone = as_lengths([[prompt, max(answers), 0] for prompt, *answers in rows])
        bounds.append(max(costs.of_rows(as_lengths(rows)).sum() / ranks, costs.of_rows(alone).max()))
        for batch in plan_of(Planner(1, rows_each, splits_rows=True), rows, ranks, costs):
            times.append(max(costs.of_rows(batch.lengths_on(rank, as_lengths(rows))).sum() for rank in range(ranks)))
    assert sum(bounds) / sum(times) > share_of_bound


def test_an_image_counts_as_work():
    """By tokens alone, the two rows with large images would share a rank."""
    lengths = replace(as_lengths([[size, 5, 5] for size in (40, 30, 20, 10)]), pixels=np.array([900, 0, 0, 900]))
    for pixel, parts in ((0, [[0, 3], [1, 2]]), (1, [[0, 2], [1, 3]])):
        (batch,) = Planner(2).plan(
            np.arange(4), lengths, 2, "shared_prompt", BY_TOKENS._replace(pixel=pixel), images=True
        )
        assert sorted(part.tolist() for part in batch.parts) == parts


def test_an_images_work_is_that_of_the_towers_matmuls(tmp_path):
    """A frozen tower runs one forward for the language model's three passes."""
    model = AutoModelForImageTextToText.from_pretrained(folder := tiny_vision.save_model(tmp_path / "model", "gemma3"))
    rows = map(tiny_vision.as_conversation, tiny_vision.rows_with_images(tmp_path, [2, 0]))
    config = Config(
        model_name_or_path=folder, dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), use_cpu=True
    )
    pixels = read_training_data(config).sample.data.lengths.pixels
    with FlopCounterMode(display=False) as images:
        model.model.vision_tower.requires_grad_(False)(torch.zeros(2, 3, 16, 16))
    with FlopCounterMode(display=False) as token:
        model.model.language_model(torch.zeros(1, 1, dtype=torch.long))
    expected = images.get_total_flops() / token.get_total_flops() / 3
    assert Sizes.of(model, model, {}).pixel_work * pixels == pytest.approx([expected, 0], rel=0.1)


def test_a_cap_on_tokens_is_met_in_few_micro_batches():
    rows = np.random.default_rng(0).integers(1, 200, (64, 3)).tolist()
    for layout in ("shared_prompt", "padded"):
        for ranks in range(1, 6):
            planned = loads(plan_of(Planner(64, max_tokens=2000), rows, ranks, PlannerCosts(), layout), rows, layout)
            assert planned.max() <= 2000 and planned.max(1).sum() < 1.15 * planned.sum() / ranks
            assert len(planned) <= planned.sum() / (2000 * ranks) * 1.25 + 1


@pytest.mark.parametrize("layout", ["padded", "encoder_decoder"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_padded_step_is_regrouped_by_length_in_no_more_memory(layout, ranks):
    rows = heavy_tailed(32 * ranks, medians=(245, 245, 245), sigma=0.8)
    before, after = (
        loads(plan_of(Planner(8, 4, regroups=regroups), rows, ranks, PlannerCosts(), layout), rows, layout).max(1)
        for regroups in (False, True)
    )
    assert after.max() <= before.max() and after.sum() < 0.8 * before.sum()


@pytest.mark.parametrize(
    "share, wanted", [(0, [16000]), (0.1, [16000]), (0.3, [4000, 400, 400, 400]), (0.75, [4000, 1200])]
)
def test_a_lone_padded_micro_batch_is_split_only_if_its_parts_leave_room_for_gradients(share, wanted):
    """At 0.3, the short rows' tokens would fit together, but their sequences do not."""
    rows, costs = [[100, 900, 900]] * 2 + [[50, 50, 50]] * 6, PlannerCosts(launch=0, share_beside_gradients=share)
    assert loads(plan_of(Planner(8), rows, 1, costs, "padded"), rows, "padded").ravel().tolist() == wanted


def test_a_pass_over_many_steps_makes_each_steps_own_plan():
    """So precomputed scores come from the same micro-batches as the policy's, and round alike."""
    lengths, order = as_lengths(heavy_tailed(100)), np.random.default_rng(0).permutation(100)

    def plan(indices):
        batches = Planner(2, 4, splits_rows=True).plan(indices, lengths, 4, "shared_prompt", BY_TOKENS)
        return [str((batch.parts, batch.is_run)) for batch in batches]

    assert plan(order) == [batch for step in np.split(order, [32, 64, 96]) for batch in plan(step)]


def test_open_lengths_split_a_long_micro_batch_even_where_memory_is_not_predicted():
    rows = [[1000, 3000, 3000], *[[100, 600, 600]] * 3]
    assert loads(plan_of(Planner(4, splits_long=True), rows, 1), rows).ravel().tolist() == [7000, 3900]
    assert len(plan_of(Planner(4), rows, 1)) == 1
