"""Our AdamW kernel against the paper's formulas in float64. Without a GPU it runs in Triton's interpreter."""

import pytest
import torch

from dist_pref.backends import optimizer as stepping

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BETAS, EPSILON, DECAYS = (0.7, 0.999), 0.1, (0.5, 0.0)
# A block has 4096.
SIZES = (1, 4096, 0, 9001, 8192)


@pytest.fixture(autouse=True)
def torch_steps(monkeypatch):
    """The steps that were left to torch."""
    pytest.importorskip("triton")
    monkeypatch.setattr(stepping, "runs_triton", lambda device: True)
    steps, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: steps.append(1) or step(self))
    return steps


def build(dtype):
    """The last weight starts at an odd address, as one in a flat buffer may. The second is always float32."""
    torch.manual_seed(0)
    weights = [torch.randn(size + 1).to(DEVICE, torch.float32 if size == 4096 else dtype) for size in SIZES]
    weights = [torch.nn.Parameter(weight[1:] if weight is weights[-1] else weight[:-1]) for weight in weights]
    groups = [{"params": part, "weight_decay": decay} for part, decay in zip((weights[:4], weights[4:]), DECAYS)]  # noqa: B905
    return weights, torch.optim.AdamW(groups, lr=0.3, betas=BETAS, eps=EPSILON, fused=True)


@torch.no_grad()
def step(optimizer, divisor=1.0, is_finite=True):
    flags = torch.tensor(divisor, device=DEVICE), torch.tensor(is_finite, device=DEVICE)
    stepping.step_fused(optimizer, lambda tensor: tensor, *flags)


def draw_gradients(weights):
    for weight in weights:
        weight.grad = torch.randn_like(weight)


def held(optimizer, weight):
    state = optimizer.state[weight]
    return [part.detach().double() for part in (weight, state["exp_avg"], state["exp_avg_sq"], state["step"])]


@pytest.mark.parametrize(
    "dtype, rounding",
    [(torch.float32, 3e-7), (torch.float16, 3e-4), pytest.param(torch.bfloat16, 2.5e-3, marks=pytest.mark.gpu)],
)
def test_each_step_is_adamws(torch_steps, dtype, rounding):
    weights, optimizer = build(dtype)
    draw_gradients(weights)
    step(optimizer)
    for resting in (weights[3], None, None):  # one falls a step behind
        draw_gradients(weights)
        before = [held(optimizer, weight) for weight in weights]
        if resting is not None:
            resting.grad = None
        step(optimizer, divisor=4.0)
        for weight, (value, mean, square, count) in zip(weights, before, strict=True):
            if weight is not resting:
                gradient, count = weight.grad.double() / 4, count + 1
                mean = BETAS[0] * mean + (1 - BETAS[0]) * gradient
                square = BETAS[1] * square + (1 - BETAS[1]) * gradient**2
                direction = mean / (1 - BETAS[0] ** count) / ((square / (1 - BETAS[1] ** count)).sqrt() + EPSILON)
                value = value - 0.3 * (direction + DECAYS[weight is weights[-1]] * value)
            for got, want in zip(held(optimizer, weight), (value, mean, square, count), strict=True):
                assert (got - want).norm() <= rounding * (want.norm() + 1)
    assert len(torch_steps) == 1


def test_a_step_that_is_not_finite_changes_nothing(torch_steps):
    weights, optimizer = build(torch.float32)
    draw_gradients(weights)
    step(optimizer)
    before = [part for weight in weights for part in held(optimizer, weight)]
    step(optimizer, divisor=torch.nan, is_finite=False)
    assert all(map(torch.equal, before, (part for weight in weights for part in held(optimizer, weight))))
    assert len(torch_steps) == 1


def test_a_weight_that_is_not_contiguous_is_left_to_torch(torch_steps):
    weight = torch.nn.Parameter(torch.ones(3, 5, device=DEVICE).T)
    optimizer = torch.optim.AdamW([weight], fused=True)
    draw_gradients([weight])
    step(optimizer), step(optimizer)
    assert len(torch_steps) == 2
