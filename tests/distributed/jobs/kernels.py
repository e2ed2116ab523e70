"""Trains with plain torch posing as the Triton kernels, to see which ranks use them."""

import os
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import dist_pref
from dist_pref.kernels import trials
from dist_pref.kernels.head import autograd
from dist_pref.kernels.head import torch_impl as torch_head
from dist_pref.kernels.layer import elementwise
from dist_pref.kernels.layer import torch_impl as torch_layers
from dist_pref.models import prepare


def train_counting_fast_calls(failing_rank, **keys):
    """Counts the calls of the fast kernels after the last plan is made. On `failing_rank`, those kernels raise."""
    calls, plan_kernels = Counter(), prepare.plan_kernels

    class Fast:
        def __init__(self, plain):
            self.plain = plain

        def __getattr__(self, name):
            if os.environ["RANK"] == str(failing_rank):
                raise RuntimeError("Failed to find C compiler")
            calls[name] += 1
            return getattr(self.plain, name)

    def plan_and_forget_calls(*args):
        plan = plan_kernels(*args)
        calls.clear()
        return plan

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(trials, "verdicts", {}))
        stack.enter_context(mock.patch.object(prepare, "plan_kernels", plan_and_forget_calls))
        for module, plain in ((autograd, torch_head), (elementwise, torch_layers)):
            stack.enter_context(mock.patch.object(module, "why_no_triton", lambda device: None))
            stack.enter_context(mock.patch.object(module, "_implementation", {False: plain, True: Fast(plain)}.get))
        dist_pref.train(dist_pref.Config(**keys))
    return {"calls": calls}
