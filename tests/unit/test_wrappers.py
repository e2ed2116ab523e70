"""`redirect_forward`, `gather_parameters` and `gather_logps` without a process group."""

import pytest
import torch

import dist_pref
from dist_pref import UsageError, gather_parameters, redirect_forward


def test_a_plain_modules_hooks_run_and_its_forward_comes_back():
    module, seen = torch.nn.Linear(2, 2), []
    module.register_forward_hook(lambda _, __, output: seen.append(output))
    assert redirect_forward(module, lambda a, model: (a, model), 1, model=2) == (1, 2) == seen[0]
    with pytest.raises(ZeroDivisionError):
        redirect_forward(module, lambda: 1 / 0)
    inputs = torch.ones(2)
    with gather_parameters(module.weight, None):
        assert torch.equal(redirect_forward(module, module, inputs), module(inputs))


def test_wrong_arguments_are_named():
    module = torch.nn.Linear(2, 2)
    with pytest.raises(UsageError, match="use DistributedDataParallel"):
        redirect_forward(torch.nn.DataParallel(module), print)
    with pytest.raises(UsageError, match="takes tensors, but got a Linear"), gather_parameters(module):
        pass


@pytest.mark.parametrize("cu_seqlens", [[1, 4], [0, 5, 3], [0, 9], [[0, 4]], [0.0, 4.0], [0]])
def test_gather_logps_refuses_bounds_that_do_not_fit_the_row(cu_seqlens):
    with pytest.raises(dist_pref.UsageError, match="cu_seqlens is"):
        dist_pref.gather_logps(torch.zeros(8), None, cu_seqlens=cu_seqlens)
