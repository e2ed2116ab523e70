"""A sequence-parallel step around the code of docs/long-context.md, in two groups of two. It runs in a worker."""

import torch
import torch.distributed as dist

from dist_pref import gather_logps
from tests.distributed.jobs.own_loop import join, manual

# Chosen, rejected, chosen, rejected, then three tokens of padding.
BOUNDS, TOKENS = [0, 5, 14, 17, 24], 27
# The first group's slices are unequal, and the second's last is empty.
CUTS = [[11, 16], [27, 0]]


def problem(group):
    torch.manual_seed(0)
    weight, hidden, targets = torch.randn(9, 4), torch.randn(2, TOKENS, 4), torch.randint(9, (2, TOKENS))
    targets[:, [0, 5]], targets[:, 1] = -100, 0
    return weight, hidden[group], targets[group]


def sliced_loop(device, averaged):
    device, rank = join(device), dist.get_rank()
    group, _ = dist.new_subgroups(2)
    weight, hidden, targets = (tensor.to(device) for tensor in problem(rank // 2))
    hidden, targets = (tensor.split(CUTS[rank // 2])[rank % 2] for tensor in (hidden, targets))
    example = manual("long-context.md")
    example["gather_logps"] = lambda *args, **kwargs: gather_logps(*args, **kwargs, averaged=averaged)
    example["packed_loss"](
        hidden, weight.requires_grad_(), targets, torch.tensor(BOUNDS), torch.zeros(4, device=device), group
    ).backward()
    dist.all_reduce(weight.grad)
    counting = torch.arange(2.0 * TOKENS, device=device).view(2, -1).split(CUTS[rank // 2], 1)[rank % 2]
    return {"gradient": (weight.grad / (4 if averaged else 2)).tolist(), "rows": gather_logps(counting, group).tolist()}


def unsplit():
    gradient = 0
    for weight, hidden, targets in map(problem, range(2)):
        logps = -torch.nn.functional.cross_entropy(hidden @ weight.requires_grad_().T, targets, reduction="none")
        margins = torch.stack([logps[0:5].sum() - logps[5:14].sum(), logps[14:17].sum() - logps[17:24].sum()])
        gradient += torch.autograd.grad(-(0.1 * margins).sigmoid().log().mean(), weight)[0] / 2
    return {"gradient": gradient, "rows": torch.arange(2.0 * TOKENS).view(2, -1)}
