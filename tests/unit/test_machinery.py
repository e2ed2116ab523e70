"""The tests' own shortcuts hide nothing: a fork behaves as a new Python does, and a thinned grid covers its pairs."""

import itertools
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests import grids
from tests.launching import finish, fork, start


@pytest.mark.parametrize(
    "ending, status",
    [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_a_fork_runs_and_ends_as_a_new_python_does(tmp_path, ending, status):
    code = "import atexit, os, sys; atexit.register(print, 'end')\n"
    code += f"print(os.getcwd(), os.environ['WORD'], sys.argv, flush=True); {ending}"
    args = ["-c", code, "one"]
    forked, new = finish(fork(args, tmp_path, WORD="a")), finish(start([sys.executable, *args], tmp_path, WORD="a"))
    assert (forked.returncode, forked.stdout) == (status, new.stdout) and str(tmp_path) in new.stdout


def test_two_ranks_share_no_random_state_and_no_order_of_sets():
    code = "import numpy, random, torch; print(hash('a'), random.random(), numpy.random.rand(), torch.rand(()).item())"
    first, second, third = (finish(fork(["-c", code], RANK=rank)).stdout.split() for rank in range(3))
    assert len({*first, *second}) == 8 and not {*first[1:]} & {*third[1:]}


def test_a_pairwise_grid_keeps_every_pair_for_each_way():
    def case(*values):
        params = dict(zip(("way", "a", "b", "c"), values, strict=True))
        return mock.Mock(function=None, callspec=SimpleNamespace(params=params), get_closest_marker="pairwise".__eq__)

    def pairs(cases):
        rows = [each.callspec.params for each in cases]
        return {(row["way"], *pair) for row in rows for pair in itertools.combinations(row.items(), 2)}

    whole = set(itertools.starmap(case, itertools.product("xy", range(3), range(3), range(3))))
    kept = whole - grids.needless_cases(whole)
    assert pairs(kept) == pairs(whole) and len(kept) < len(whole) / 2
