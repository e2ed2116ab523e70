"""When a run replays CUDA graphs, and when it gives them up. tests/gpu/test_graphs.py runs them."""

from types import SimpleNamespace

import pytest

from dist_pref.models.fuse import graphs

GIB = 2**30
POOL = graphs.MAX_GRAPHED_TOKENS * 2**20 + 8


class Card:
    """Stands for the budget, the pool and the driver. A token's activations take 1 MiB."""

    device = None

    def __init__(self):
        self.room, self.free, self.pools = 10 * GIB, 10 * GIB, 0

    def layer_bytes(self, tokens):
        return tokens * 2**20

    def has_room(self, tokens, needed_bytes, spare_fraction):
        return needed_bytes <= self.room

    def make_pool(self, device, size):
        self.pools += 1
        return SimpleNamespace(passes=0, free=lambda: setattr(self, "pools", self.pools - 1))


@pytest.fixture
def card(monkeypatch):
    card = Card()
    monkeypatch.setattr(graphs, "Pool", card.make_pool)
    monkeypatch.setattr(graphs, "leave_room_outside_torch", lambda *_: card.free)
    return card


def begun(card):
    run = graphs.LayerGraphs(card, largest_layer=1, cast_bytes=0, gradient_bytes=GIB)
    run.begin()
    return run


def replays(run, *lengths, trains=True, is_rounded=True):
    batches = (
        SimpleNamespace(positions=each, has_rounded_length=is_rounded, attention=SimpleNamespace(shape=each))
        for each in lengths
    )
    return [run.replay_for(batch, "policy", trains=trains) is not None for batch in batches]


def test_only_a_short_rounded_length_that_recurs_is_replayed(card):
    run = begun(card)
    assert replays(run, 64, 64, is_rounded=False) == [False, False] and card.pools == 0
    assert replays(run, 64, 128, 64, 4160, 4160, 128) == [False, False, True, False, False, True]
    assert replays(run, 64, trains=False) == [False]
    assert (card.pools, run.held_bytes) == (1, POOL)


def test_nothing_is_replayed_before_the_first_update(card):
    assert replays(graphs.LayerGraphs(card, 1, 0, 0), 64, 64) == [False, False]


def test_a_long_training_row_takes_the_pools_memory_and_a_long_evaluation_does_not(card):
    run = begun(card)
    replays(run, 64, 64)
    replays(run, 9000, trains=False)
    assert replays(run, 64, 9000, 64) == [True, False, False]
    assert (card.pools, run.held_bytes) == (0, 0)


@pytest.mark.parametrize("room, free", [(POOL + GIB - 1, 10 * GIB), (10 * GIB, POOL)], ids=["gradients", "capture"])
def test_no_pool_is_made_without_room(card, room, free):
    card.room, card.free = room, free
    assert replays(begun(card), 64, 64) == [False, False] and card.pools == 0


def test_the_pool_is_made_once_there_is_room(card):
    run, card.room = begun(card), POOL  # enough for the reference alone
    assert replays(run, 64, 64, trains=False) + replays(run, 64, 64) == [False] * 4 and card.pools == 0
    card.room = 10 * GIB
    assert replays(run, 64, 64) == [False, True]
