"""Which of the fast kernels run. An execution plan holds these choices, and hands them to the code that runs kernels.

Each fast kernel has a *check*, such as `why_plain_head`. It takes a device, a dtype and any sizes that matter, runs the
kernel's trial, and returns why the kernel must not be used, or None.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch

Check = Callable[..., str | None]
# Runs a check, whose arguments are bound, on every rank. All ranks get the same reason if any of them has one.
Agree = Callable[[Callable[[], str | None]], str | None]


def alone(check: Callable[[], str | None]) -> str | None:
    """The `Agree` of a process that need not agree with others."""
    return check()


class KernelChoices:
    def __init__(self) -> None:
        self._reasons: dict[Hashable, str | None] = {}

    def decide(
        self, agree: Agree, check: Check, device: torch.device, dtype: torch.dtype, *sizes: Hashable
    ) -> str | None:
        """Runs `check` on every rank, and records and returns the result. Call it only while making the plan."""
        if (key := (check, device.type, dtype, sizes)) not in self._reasons:
            self._reasons[key] = agree(partial(check, device, dtype, *sizes))
        return self._reasons[key]

    def allows(self, check: Check, device: torch.device, dtype: torch.dtype, *sizes: Hashable) -> bool:
        """Whether the fast kernel runs. For a call that no plan foresaw, this process's own check decides."""
        key = check, device.type, dtype, sizes
        return not (self._reasons[key] if key in self._reasons else check(device, dtype, *sizes))


# For callers without a plan, such as `token_logps` and the probes.
UNPLANNED = KernelChoices()
