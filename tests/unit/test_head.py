"""`token_logps` and the scores behind it against full float64 logits, for each implementation."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dist_pref import token_logps
from dist_pref.kernels.head import autograd
from dist_pref.kernels.head.types import HeadOptions
from tests.ways import device_of, on

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-3, torch.float16: 1e-3}


@pytest.fixture
def device(way, monkeypatch):
    monkeypatch.setattr(autograd, "why_plain_head", lambda *_: "the test asks" if way == "torch" else None)
    return device_of(way)


def make(device, dtype=torch.float32, *, tokens=70, vocab=203, width=40, logit_std=3.0, bias=False, frozen=False):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width).to(device, dtype).requires_grad_()
    weight = (torch.randn(vocab, width) * logit_std / width**0.5).to(device, dtype).requires_grad_(not frozen)
    offsets = torch.randn(vocab).to(device, dtype).requires_grad_(not frozen) if bias else None
    targets = torch.randint(vocab, (tokens,)).to(device)
    targets[:2] = torch.tensor([0, vocab - 1])
    targets[3::5] = -100
    return hidden, weight, targets, offsets


def full_logits(hidden, weight, bias, softcap=None, scale=1.0):
    logits = scale * (hidden.double() @ weight.double().T + (0 if bias is None else bias.double()))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_matches(hidden, weight, targets, bias, *, upstream_size=1.0, head_memory_gib=2.5, **shape):
    leaves = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]
    exact = {id(leaf): leaf.detach().double().requires_grad_() for leaf in leaves}
    logits = full_logits(*(exact.get(id(tensor), tensor) for tensor in (hidden, weight, bias)), **shape)
    want = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    got = token_logps(hidden, weight, targets, bias, head_memory_gib=head_memory_gib, **shape)
    assert got.dtype == torch.float32
    torch.testing.assert_close(got, want.float(), rtol=2e-5, atol=5e-6 * logits[logits.isfinite()].abs().max().item())

    upstream = torch.randn_like(got) * upstream_size
    wanted = torch.autograd.grad(want, list(exact.values()), upstream.double())
    for leaf, grad, want_grad in zip(leaves, torch.autograd.grad(got, leaves, upstream), wanted, strict=True):
        assert error(grad, want_grad) < TOLERANCE[leaf.dtype]


def gib_for(rows, vocab, dtype=torch.float32):
    return rows * vocab * dtype.itemsize / 2**30


@pytest.mark.pairwise
@on()
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bias, shape", [(False, {}), (True, {"softcap": 4.0, "scale": 1.7})], ids=["plain", "all"])
@pytest.mark.parametrize("budget", [2.5, gib_for(12, 256), 0], ids=["kept", "partly-kept", "recomputed"])
def test_values_and_gradients(device, dtype, frozen, bias, shape, budget):
    assert_matches(*make(device, dtype, bias=bias, frozen=frozen), head_memory_gib=budget, **shape)


@on()
@pytest.mark.parametrize("vocab, width", [(2, 8), (257, 33), (512, 64)])
def test_odd_sizes(device, dtype, vocab, width):
    assert_matches(*make(device, dtype, vocab=vocab, width=width, tokens=131))


@on()
def test_targets_far_below_the_top_logit(device, dtype):
    assert_matches(*make(device, dtype, logit_std=40.0))


@on()
def test_confident_predictions(device, dtype):
    hidden, weight, _, _ = make(device, dtype, logit_std=12.0)
    assert_matches(hidden, weight, full_logits(hidden, weight, None).argmax(1), None)


@on(dtypes=None)
def test_tokens_ruled_out_by_the_bias(device):
    hidden, weight, targets, bias = make(device, bias=True)
    bias.data[100:110] = -torch.inf
    assert_matches(hidden, weight, targets.masked_fill((targets >= 100) & (targets < 110), 0), bias)


@on(dtypes=None)
@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_one_trained_input(device, trained):
    hidden, weight, targets, bias = make(device, bias=True, frozen=True)
    {"weight": weight, "bias": bias}[trained].requires_grad_()
    assert_matches(hidden.detach(), weight, targets, bias)


@on(dtypes=None)
@pytest.mark.parametrize("upstream_size", [1e-2, 1e3])
def test_float16_keeps_its_range(device, upstream_size):
    assert_matches(*make(device, torch.float16), upstream_size=upstream_size)


@on()
@pytest.mark.parametrize("logit_std, softcap", [(3.0, None), (40.0, None), (3.0, 4.0)])
def test_statistics(device, dtype, logit_std, softcap):
    hidden, weight, targets, bias = make(device, dtype, bias=True, logit_std=logit_std)
    logits = full_logits(hidden, weight, bias, softcap)
    targets = torch.where(targets < 0, logits.argmax(1), targets)
    options = HeadOptions(softcap=softcap, statistics=True, collision=True)
    got = autograd.score_tokens(hidden, weight, bias, targets, options)
    want = (
        torch.distributions.Categorical(logits=logits).entropy(),
        logits.mean(1),
        logits.argmax(1) == targets,
        logits.softmax(1).square().sum(1).log(),
    )
    for field, expected in zip(got[1:], want, strict=True):
        assert not field.requires_grad
        torch.testing.assert_close(field, expected.float(), rtol=1e-4, atol=3e-5 * logit_std)


@on(dtypes=[torch.bfloat16, torch.float16])
def test_autocast_multiplies_in_16_bits_and_returns_float32_gradients(device, dtype):
    hidden, weight, targets, _ = make(device)
    with torch.autocast(device, dtype):
        got = token_logps(hidden, weight, targets)
        got.sum().backward()
    rounded = [tensor.detach().to(dtype).double().requires_grad_() for tensor in (hidden, weight)]
    want = -torch.nn.functional.cross_entropy(full_logits(*rounded, None), targets, reduction="none")
    want.sum().backward()
    assert error(got, want) < 1e-5
    assert error(hidden.grad, rounded[0].grad) < TOLERANCE[dtype]
    assert error(weight.grad, rounded[1].grad) < TOLERANCE[dtype]


@on(dtypes=None)
@pytest.mark.parametrize("frozen", [False, True])
def test_no_scored_token_gives_zero_gradients(device, frozen):
    hidden, weight, targets, bias = make(device, bias=True, frozen=frozen)
    got = token_logps(hidden, weight, torch.full_like(targets, -100), bias)
    got.sum().backward()
    assert not got.any()
    for leaf in (hidden,) if frozen else (hidden, weight, bias):
        assert torch.equal(leaf.grad, torch.zeros_like(leaf))


@on(dtypes=None)
def test_batched_strided_inputs_and_another_ignore_index(device):
    hidden, weight, targets, _ = make(device, tokens=24)
    hidden, targets = hidden.view(4, 6, -1)[:, :-1], targets.clamp(min=0).view(4, 6)[:, 1:].int()
    got = token_logps(hidden, weight.T.contiguous().T, targets, ignore_index=0)
    want = full_logits(hidden, weight, None).log_softmax(-1).gather(-1, targets.long()[..., None])[..., 0]
    torch.testing.assert_close(got, (want * (targets != 0)).float())


@on(dtypes=None)
@pytest.mark.parametrize("frozen", [False, True])
def test_backward_twice(device, frozen):
    hidden, weight, targets, _ = make(device, frozen=frozen)
    total = 3 * token_logps(hidden, weight, targets, head_memory_gib=gib_for(20, 256)).sum()
    first, second = (torch.autograd.grad(total, hidden, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, second)


@on(dtypes=None)
def test_what_a_frozen_head_keeps_becomes_the_gradient(device):
    hidden, weight, targets, _ = make(device, frozen=True)
    logps = autograd.score_tokens(hidden, weight, None, targets.clamp(min=0), HeadOptions()).logps
    (kept,) = logps.grad_fn.saved_tensors
    assert torch.autograd.grad(logps.sum(), hidden)[0].data_ptr() == kept.data_ptr()


@on("torch", "cuda", dtypes=None)
def test_error_does_not_grow_with_the_number_of_chunks(device):
    hidden, weight, targets, _ = make(device, torch.bfloat16, tokens=4096, vocab=256)
    targets = targets.clamp(min=0)
    exact = weight.detach().double().requires_grad_()
    (-torch.nn.functional.cross_entropy(full_logits(hidden.detach(), exact, None), targets, reduction="sum")).backward()
    errors = []
    for chunks in (1, 16, 1024):
        budget = gib_for(4096 // chunks, 256, torch.bfloat16 if device == "cuda" else torch.float32)
        (grad,) = torch.autograd.grad(token_logps(hidden, weight, targets, head_memory_gib=budget).sum(), weight)
        errors.append(error(grad, exact.grad))
    assert max(errors) < min(1.05 * errors[0], 4e-3)


class Work(TorchDispatchMode):
    """Counts the multiplications of matmuls, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    "frozen, kept_rows, matmuls", [(True, 40, 2), (True, 10, 2), (False, 40, 3), (False, 10, 3.75), (False, 0, 4)]
)
def test_only_tokens_beyond_the_budget_are_computed_twice(frozen, kept_rows, matmuls):
    hidden, weight, targets, _ = make("cpu", tokens=50, vocab=256, frozen=frozen)
    with Work() as work:
        token_logps(hidden, weight, targets, head_memory_gib=gib_for(kept_rows, 256)).sum().backward()
    assert work.multiplications == matmuls * (targets != -100).sum() * weight.numel()


@pytest.mark.parametrize("tokens", [2048, 8192])
@pytest.mark.parametrize("grad", [False, True])
def test_nothing_grows_as_tokens_times_vocabulary(tokens, grad):
    hidden, weight, targets, _ = make("cpu", tokens=tokens, vocab=32768, width=4)
    with Work() as work, torch.set_grad_enabled(grad):
        logps = token_logps(hidden, weight, targets, head_memory_gib=2**-4 if grad else 2.5)
        if grad:
            logps.sum().backward()
    assert work.largest <= 2**24
    if not grad:
        assert work.multiplications == (targets != -100).sum() * weight.numel()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"targets": torch.full((70,), 203)}, "Target 203 is outside the vocabulary of 203"),
        ({"targets": torch.full((70,), -1)}, "Target -1 is outside"),
        ({"targets": torch.zeros(69, dtype=torch.long)}, "one per hidden state"),
        ({"targets": torch.zeros(70)}, "integer token ids"),
        ({"weight": torch.zeros(40, 203)}, r"\[vocab, width\]"),
        ({"weight": torch.zeros(203, 40).bfloat16()}, "cast one"),
        ({"bias": torch.zeros(5)}, "one value per row"),
        ({"softcap": 0.0}, "positive"),
        ({"head_memory_gib": -1}, "0 or more"),
    ],
)
def test_bad_input_is_named(change, message):
    hidden, weight, targets, _ = make("cpu")
    with pytest.raises(ValueError, match=message):
        token_logps(**{"hidden": hidden, "weight": weight, "targets": targets} | change)
