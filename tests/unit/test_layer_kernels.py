"""The layers' kernels against transformers' own modules in float64, for each implementation."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from dist_pref.kernels.layer import elementwise
from dist_pref.kernels.layer.linear import Projection, adapted_linear
from dist_pref.kernels.layer.torch_impl import ExpertGate, RmsNorm
from tests.parity import DEVICES
from tests.ways import on

# One rounding.
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 2.5e-3, torch.float16: 3e-4}


def assert_matches(ours, exact, trained, *constants, tolerance):
    def results(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in trained]
        outputs = function(*leaves, *(tensor.to(dtype) for tensor in constants))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        # Whole numbers, which every dtype holds exactly.
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randint(-9, 9, output.shape, generator=generator).to(output) for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    for got, want in zip(results(ours, None), results(exact, torch.float64), strict=True):
        assert got.shape == want.shape and (got - want).norm() <= tolerance * want.norm()


@pytest.mark.pairwise
@on()
@pytest.mark.parametrize("shape", [(19, 3072), (3, 201, 24), (0, 64)])
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_norm(kernels, draw, dtype, shape, is_mixed, has_residual):
    stream = torch.float32 if is_mixed else dtype
    states, weight, upstream = draw(*shape, dtype=stream), draw(shape[-1], dtype=stream), draw(*shape)
    branch, residual_grad = (draw(*shape), draw(*shape, dtype=stream)) if has_residual else (None, None)
    rms = RmsNorm(weight, 0.1, offset=float(is_mixed))
    total, normed = kernels.norm(states, rms, dtype, branch)
    gradient, weight_grad = kernels.norm_backward(total, rms, upstream, residual_grad, has_residual)
    assert torch.equal(total, states + branch if has_residual else states)
    assert (normed.dtype, gradient.dtype, weight_grad is None) == (dtype, stream, not has_residual)

    total, weight = total.double().requires_grad_(), weight.double().requires_grad_()
    want = (is_mixed + weight) * total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt()
    want.backward(upstream.double())
    pairs = [
        (normed, want),
        (gradient, total.grad + (residual_grad if has_residual else 0)),
        (weight_grad, weight.grad),
    ]
    for got, want in pairs[: 2 + has_residual]:
        assert (got - want).norm() <= TOLERANCE[got.dtype] * want.norm()


@on()
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_branch_with_a_norm_of_its_own(kernels, draw, dtype, is_mixed):
    stream = torch.float32 if is_mixed else dtype
    states, branch, weights = draw(19, 2560, dtype=stream), 3 * draw(19, 2560), draw(2, 2560, dtype=stream)
    rms, of_branch = RmsNorm(weights[0], 0.1), RmsNorm(weights[1], 0.3, offset=1.0)
    total, normed = kernels.norm(states, rms, dtype, branch, of_branch)
    want = states + (1 + weights[1].double()) * branch / (branch.double().square().mean(1, keepdim=True) + 0.3).sqrt()
    want_normed = weights[0].double() * total / (total.double().square().mean(1, keepdim=True) + 0.1).sqrt()
    for got, exact in [(total, want), (kernels.add_normed(states, branch, of_branch), want), (normed, want_normed)]:
        assert (got - exact).norm() <= TOLERANCE[got.dtype] * exact.norm()


@pytest.mark.pairwise
@on()
@pytest.mark.parametrize("shape", [(2, 3, 2100), (5, 96), (1, 0, 64)])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("size", [2, 60])
@pytest.mark.parametrize("activation, theirs", [("silu", "silu"), ("gelu_tanh", "gelu_new")])
def test_gate(kernels, draw, dtype, shape, size, activation, theirs):
    assert_matches(
        lambda gates, values: elementwise.gate(gates, values, activation),
        lambda gates, values: ACT2FN[theirs](gates) * values,
        [size * draw(*shape), draw(*shape)],
        tolerance=TOLERANCE[dtype],
    )


@pytest.mark.pairwise
@on()
@pytest.mark.parametrize(
    "heads, key_heads, head_dim, rotated", [(12, 3, 80, 80), (1, 1, 2, 2), (8, 8, 128, 128), (9, 2, 80, 20)]
)
@pytest.mark.parametrize("rows_of_angles", [1, 2])
def test_rotation(kernels, draw, dtype, heads, key_heads, head_dim, rotated, rows_of_angles):
    query, key = draw(2, 5, heads, head_dim).transpose(1, 2), draw(2, key_heads, 5, head_dim)
    cos, sin = draw(2, rows_of_angles, 5, rotated, dtype=torch.float32)
    assert_matches(elementwise.rotate, apply_rotary_pos_emb, [query, key], cos, sin, tolerance=TOLERANCE[dtype])


@on()
@pytest.mark.parametrize("head_dim, rotated", [(256, 256), (256, 64), (80, 20), (24, 0)])
def test_norm_and_rotation_of_some_heads_of_a_projection(kernels, draw, dtype, head_dim, rotated):
    (whole, gradient), weight, upstream = draw(2, 23, 7, head_dim), draw(head_dim), draw(23, 3, head_dim)
    rms, angles = RmsNorm(weight, 0.1, offset=1.0), draw(2, 23, rotated).unbind() if rotated else None
    untouched = gradient[:, ::2].clone()
    got = kernels.norm_rotate(whole[:, 1::2], rms, angles)
    weight_grad = kernels.norm_rotate_backward(whole[:, 1::2], rms, angles, upstream, gradient[:, 1::2], True)
    assert torch.equal(gradient[:, ::2], untouched)

    heads, weight = leaves = whole[:, 1::2].double().requires_grad_(), weight.double().requires_grad_()
    want = (1 + weight) * heads / (heads.square().mean(-1, keepdim=True) + 0.1).sqrt()
    want = apply_rotary_pos_emb(want, want, *(each.double() for each in angles))[0] if angles else want
    wanted = want, *torch.autograd.grad(want, leaves, upstream.double())
    for ours, exact in zip((got, gradient[:, 1::2], weight_grad), wanted, strict=True):
        assert (ours - exact).norm() <= TOLERANCE[dtype] * exact.norm()


@on()
@pytest.mark.parametrize("form", [ExpertGate(), ExpertGate("gelu_tanh"), ExpertGate(limit=1.3, alpha=1.7)], ids=str)
def test_expert_gate(kernels, draw, dtype, form):
    both, weights, upstream = draw(7, 2200), draw(7, dtype=torch.float32), draw(7, 1100)
    bias, experts = draw(3, 2200) if form.limit else None, torch.tensor([0, 0, 2, 2, 2, 2, 2], device=both.device)
    inputs = both, weights, bias, experts, form
    got = kernels.expert_gate(*inputs), *kernels.expert_gate_backward(*inputs, upstream)

    both, weights = leaves = both.double().requires_grad_(), weights.double().requires_grad_()
    if form.limit:
        gates, values = (both + bias[experts]).view(7, -1, 2).unbind(2)
        gates = gates.clamp(max=1.3)
        want = gates * (1.7 * gates).sigmoid() * (values.clamp(-1.3, 1.3) + 1) * weights[:, None]
    else:
        want = ACT2FN[form.activation.replace("tanh", "new")](both[:, :1100]) * both[:, 1100:] * weights[:, None]
    for ours, exact in zip(got, (want, *torch.autograd.grad(want, leaves, upstream.double())), strict=True):
        assert (ours - exact).norm() <= TOLERANCE[dtype] * exact.norm()


@on()
def test_rows_go_to_their_routes_and_back(kernels, draw, dtype):
    by_token, by_route = draw(5, 2200), draw(15, 2200)
    places = torch.randperm(15).view(5, 3).to(by_token.device)
    copied, summed = kernels.copy_to_routes(by_token, places), kernels.sum_by_token(by_route, places)
    exact = by_route.double()[places].sum(1)
    assert all(torch.equal(copied[own], by_token) for own in places.T)
    assert (summed - exact).norm() <= TOLERANCE[dtype] * exact.norm()


@on()
def test_squared_relu_with_and_without_routing_weights(kernels, draw, dtype):
    rows, weights, upstream = draw(3, 2200), draw(3, dtype=torch.float32), draw(3, 2200)
    inputs = rows, weights, None, None, ExpertGate("relu2")
    got = [kernels.squared_relu(rows), kernels.squared_relu_backward(rows, upstream)]
    got += [kernels.expert_gate(*inputs), *kernels.expert_gate_backward(*inputs, upstream)]

    rows, weights = leaves = rows.double().requires_grad_(), weights.double().requires_grad_()
    plain, routed = ACT2FN["relu2"](rows), ACT2FN["relu2"](rows) * weights[:, None]
    want = [plain, *torch.autograd.grad(plain, rows, upstream.double())]
    want += [routed, *torch.autograd.grad(routed, leaves, upstream.double())]
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() <= TOLERANCE[dtype] * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision, tolerance", [(torch.float32, 2e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("tokens", [0, 37])
def test_lora(device, precision, tolerance, tokens):
    torch.manual_seed(0)
    shapes = (2, tokens, 48), (4, 48), (72, 4), (72, 48)
    states, down, up, weight = (torch.randn(shape).to(device, precision) for shape in shapes)
    assert_matches(
        lambda states, down, up, weight: adapted_linear(states, Projection(weight, None, down, up, 0.7)),
        lambda states, down, up, weight: states @ (weight + 0.7 * up @ down).T,
        [states, down.float(), up.float()],
        weight,
        tolerance=tolerance,
    )
