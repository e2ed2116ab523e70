"""Jobs that watch the collectives of a run."""

import json
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dist_pref
from dist_pref.training.loop import Hook
from dist_pref.training.setup.data import BatchedData, train_sources
from dist_pref.training.setup.inputs import Inputs
from dist_pref.training.setup.models import load_models, policy_spec
from dist_pref.training.setup.start import started
from dist_pref.training.step import Pass


def gathers_by_size(step):
    step()  # wrappers plan their gathers from the first
    with Collectives() as collectives:
        step()
    return Counter(call for call in collectives.calls if "allgather" in call.replace("_", ""))


def count_gathers(**keys):
    if "deepspeed" in keys:  # with no prefetching or reuse, each gather is one module's
        values = json.loads(Path(keys["deepspeed"]).read_text())
        values["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
        keys["deepspeed"] += f".{os.environ['RANK']}"
        Path(keys["deepspeed"]).write_text(json.dumps(values))
    config = dist_pref.Config(**keys)
    with started(config) as (backend, sources):
        return _count_gathers(config, backend, Inputs.resolve(config, sources))


def _count_gathers(config, backend, inputs):
    batched = BatchedData(inputs.prepare(train_sources(inputs.config)), None, config.planner(is_trained=True), True)
    models = load_models(inputs, backend, policy_spec(config, inputs.sources, is_trained=True), [])

    def ours():
        Pass(batched, np.arange(8), models, backend, config, trains=True).run()
        backend.step(0.0)

    def plain():
        ids = torch.arange(8, device=backend.world.device)[None]
        for is_last in (False, True):
            with backend.micro_batch(is_last=is_last):
                with torch.no_grad():
                    models.reference.scorer.wrapper(input_ids=ids, use_cache=False)
                backend.backward(models.policy.wrapper(input_ids=ids, labels=ids, use_cache=False).loss)
        backend.step(0.0)

    return {"ours": gathers_by_size(ours), "plain": gathers_by_size(plain)}


class Collectives(TorchDispatchMode):
    """Each collective's name and, unless ranks may send unequal parts, the dtypes and shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:  # it comes back with the local tensors
            return NotImplemented
        if "c10d" in function.namespace:
            tensors = [] if "alltoall" in str(function) else tree_leaves(args)
            self.calls.append(f"{function} {[(each.dtype, *each.shape) for each in tensors if torch.is_tensor(each)]}")
        return function(*args, **kwargs or {})


def train_listing_collectives(hook_on_rank_0=False, **keys):
    """Those from the first step on. The hook is added as a tracker's `watch` would add it, after the first step."""

    class Listen(Hook):
        def start(self, state):
            stack.enter_context(collectives)

        def run(self, state):
            if hook_on_rank_0 and state.progress.step == 1 and state.backend.world.is_main:
                layer = next(each for each in state.models.policy.model.modules() if hasattr(each, "q_proj"))
                layer.q_proj.register_forward_pre_hook(lambda *_: None)

    collectives = Collectives()
    with ExitStack() as stack:
        dist_pref.train(dist_pref.Config(**keys), [Listen()])
    return {"collectives": collectives.calls}


class Timeline(TorchDispatchMode):
    """In the order of issue: how many values each all-gather fetches, each reduction, and the first matmul of a tiny
    layer's forward and of its backward."""

    MARKS: ClassVar = {((64, 128), (1, 64)): "forward", ((64, 96), (96, 1)): "backward"}

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = str(function).replace("_", "")
        if "c10d" in function.namespace and "allgather" in name:
            gathered = [each for each in tree_leaves(args[0]) if each.is_floating_point()]
            self.events += [["gather", sum(each.numel() for each in gathered)]] * bool(gathered)
        elif "reducescatter" in name:
            self.events.append(["reduce", 0])
        elif function in (torch.ops.aten.mm.default, torch.ops.aten.addmm_.default) and args[-2].stride(1) == 1:
            self.events += [[mark, 0] for mark in [self.MARKS.get((args[-1].shape, args[-1].stride()))] if mark]
        return function(*args, **kwargs or {})


def train_with_a_timeline(**keys):
    """Of the third step: wrappers plan their gathers from the earlier ones."""

    class Listen(Hook):
        needs_models = True

        def before_step(self, state, step):
            stack.enter_context(timeline) if step == 3 else stack.close()

    timeline = Timeline()
    with ExitStack() as stack:
        dist_pref.train(dist_pref.Config(**keys), [Listen()])
    return {"events": timeline.events}
