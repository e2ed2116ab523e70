"""One rank of `launching.Ranks`: runs its jobs, and notes what a test cannot see from outside."""

import gc
import itertools
import json
import logging
import os
import pkgutil
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import dist_pref
from dist_pref.cli.check.command import check as run_check
from dist_pref.parallel import broadcast
from dist_pref.training.loop import Hook
from tests.faults import train_on_a_small_disk, train_with_a_nan, without_curves, without_fsync  # noqa: F401  (jobs)
from tests.launching import collect_less_often, freezing_new_imports

# These jobs start ZeRO-3 themselves. It replaces torch's `linear` for good, which would reach other tests' jobs.
OWN_WRAPPERS = tuple(f"tests.distributed.jobs.{name}" for name in ("own_loop", "sliced_loop", "accelerated"))


def train(**keys):
    return dist_pref.train(dist_pref.Config(**keys))


def evaluate(**keys):
    return dist_pref.evaluate(dist_pref.Config(**keys))


def check(**keys):
    return {"rows": [(*row, row.passes) for row in run_check(dist_pref.Config(**keys))]}


def local(parameter):
    return parameter.to_local() if hasattr(parameter, "to_local") else getattr(parameter, "ds_tensor", parameter)


def embeddings():
    return [thing for thing in gc.get_objects() if type(thing) is torch.nn.Embedding]


def train_counting_weights(**keys):
    """Notes which weights this rank reads, receives and holds."""
    facts, whole = {"most_whole": 0, "read_weights": False}, []
    real_fill, real_read = broadcast.fill, transformers.AutoModelForCausalLM.from_pretrained

    def fill(parameter, values):
        whole.append((StorageWeakRef(values.untyped_storage()), values.numel()))
        facts["most_whole"] = max(facts["most_whole"], sum(size for storage, size in whole if not storage.expired()))
        real_fill(parameter, values)

    def read(*args, **kwargs):
        facts["read_weights"] = True
        return real_read(*args, **kwargs)

    class Count(Hook):
        def start(self, state):
            for name, scorer in zip(("policy", "reference"), state.models.scorers, strict=False):
                facts[f"{name}_head"] = local(scorer.model.get_output_embeddings().weight).numel()
            tables = [each.weight for each in embeddings() if id(each) not in before and not each.weight.is_meta]
            facts["embeddings_held"] = sum(local(table).untyped_storage().nbytes() > 0 for table in tables)

    gc.collect()
    before = set(map(id, embeddings()))
    with (
        mock.patch.object(broadcast, "fill", fill),
        mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", read),
    ):
        dist_pref.train(dist_pref.Config(**keys), [Count()])
    return facts


def train_counting_head_tokens(**keys):
    counts = []

    class Count(Hook):
        def start(self, state):
            head = state.models.policy.model.get_output_embeddings()
            head.register_forward_pre_hook(lambda _, args: counts.append(len(args[0])))

    dist_pref.train(dist_pref.Config(**keys), [Count()])
    return {"head_tokens": counts}


class Messages(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def run_job(function, arguments, rank):
    logger, linear = logging.getLogger("dist_pref"), torch.nn.functional.linear
    logger.setLevel(logging.INFO)
    logger.handlers = [messages := Messages()]
    # Of the whole model, whose outputs are ours. T5's layers return a view of their own.
    warnings.filterwarnings("error", r"FSDP2-wrapped module \(\w+(?-i:For)\w+\) returned a view")
    arguments = {key: value.format(rank=rank) if isinstance(value, str) else value for key, value in arguments.items()}
    try:
        result = (pkgutil.resolve_name(function) if ":" in function else globals()[function])(**arguments)
    except dist_pref.UsageError as error:
        result = {"error": str(error)}
    return result | {"log": messages.text, "keeps_linear": torch.nn.functional.linear is linear}


def main(folder):
    rank = int(os.environ["RANK"])
    if 0 < torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # Taken for separate hosts, NCCL ranks can share a GPU.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    collect_less_often()
    gc.freeze()  # or each collection would walk the libraries
    for job in (folder / f"{number}.job" for number in itertools.count()):
        idle_since = time.monotonic()
        while not job.exists():
            if (folder / "end").exists() or not folder.exists():
                return
            time.sleep(0.02 if time.monotonic() < idle_since + 2 else 0.2)  # the ranks idle through most tests
        partial = job.with_suffix(f".{rank}-partial")
        function, arguments = json.loads(job.read_text())
        linear = torch.nn.functional.linear
        with freezing_new_imports():
            partial.write_text(json.dumps(run_job(function, arguments, rank)))
        if function.startswith(OWN_WRAPPERS):
            torch.nn.functional.linear = linear
        partial.rename(job.with_suffix(f".{rank}"))


if __name__ == "__main__":
    with without_curves(), without_fsync():
        main(Path(sys.argv[1]))
