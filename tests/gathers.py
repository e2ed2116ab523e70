"""Counts the all-gathers of our step, and of plain training on the same wrapped models."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import dist_pref
from dist_pref.training.setup.models import load_models, policy_recipe
from dist_pref.training.setup.start import started
from dist_pref.training.step import run_pairs


def gathers_by_size(step):
    step()  # wrappers plan their gathers from the first
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    events = [event for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    return Counter(str(event.input_shapes) for event in events if "allgather" in event.name.replace("_", ""))


def count_gathers(**keys):
    if "deepspeed" in keys:  # with no prefetching or reuse, each gather is one module's
        values = json.loads(Path(keys["deepspeed"]).read_text())
        values["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
        keys["deepspeed"] += f".{torch.distributed.get_rank()}"
        Path(keys["deepspeed"]).write_text(json.dumps(values))
    config = dist_pref.Config(**keys)
    with started(config) as (backend, inputs):
        return _count_gathers(config, backend, inputs)


def _count_gathers(config, backend, inputs):
    data = inputs.prepare(inputs.train_source())
    models = load_models(config, inputs, backend, policy_recipe(config, inputs, is_trained=True), [])

    def ours():
        run_pairs(data, np.arange(8), config.train_batching, models, backend, config)
        backend.step(0.0)

    def plain():
        ids = torch.arange(8, device=backend.world.device)[None]
        for is_last in (False, True):
            with backend.micro_batch(is_last=is_last):
                with torch.no_grad():
                    models.reference.wrapper(input_ids=ids, use_cache=False)
                backend.backward(models.policy.wrapper(input_ids=ids, labels=ids, use_cache=False).loss)
        backend.step(0.0)

    return {"ours": gathers_by_size(ours), "plain": gathers_by_size(plain)}
