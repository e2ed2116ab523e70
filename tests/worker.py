"""One rank of a test launch: runs the jobs of `launching.run_jobs`, and notes what a test cannot see from outside.

A job is a function of this module, or `module:function`.
"""

import gc
import json
import logging
import os
import pkgutil
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import dist_pref
from dist_pref.cli.check.command import check as run_check
from dist_pref.models.score import head
from dist_pref.parallel import broadcast as spreading
from dist_pref.training import loop as steps
from dist_pref.training import train as loop
from dist_pref.training.output import summary
from tests.accelerated import accelerate_example, trl_trainer  # noqa: F401  (jobs)
from tests.faults import train_on_a_small_disk, train_with_a_nan  # noqa: F401  (jobs)
from tests.gathers import count_gathers  # noqa: F401  (a job)
from tests.own_loop import misuse, own_loop, preference_loss  # noqa: F401  (jobs)
from tests.sliced_loop import sliced_loop  # noqa: F401  (a job)


def local(parameter):
    return parameter.to_local() if hasattr(parameter, "to_local") else getattr(parameter, "ds_tensor", parameter)


def collectives(device):
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_backend(device)._get_sequence_number_for_group() for group in groups)


def train(**keys):
    """The real run, watched."""
    facts = {"most_whole": 0, "collectives": 0, "read_weights": False, "head_tokens": []}
    whole, device = [], torch.device("cpu" if keys["use_cpu"] else "cuda")
    real_fill, real_load, real_run = spreading.fill, loop.load_models, steps.queue_pairs
    real_score = head.score_tokens
    real_read = transformers.AutoModelForCausalLM.from_pretrained

    def fill(parameter, values):
        whole.append((StorageWeakRef(values.untyped_storage()), values.numel()))
        facts["most_whole"] = max(facts["most_whole"], sum(size for storage, size in whole if not storage.expired()))
        real_fill(parameter, values)

    def read(*args, **kwargs):
        facts["read_weights"] = True
        return real_read(*args, **kwargs)

    def score_tokens(hidden, *args):
        facts["head_tokens"].append(len(hidden))
        return real_score(hidden, *args)

    def load_models(*args):
        gc.collect()
        before = {id(thing) for thing in gc.get_objects() if type(thing) is torch.nn.Embedding}
        models = real_load(*args)
        for name in ("policy", "reference"):
            if scorer := getattr(models, name):
                facts[f"{name}_head"] = local(scorer.model.get_output_embeddings().weight).numel()
        tables = [
            thing.weight for thing in gc.get_objects() if type(thing) is torch.nn.Embedding and id(thing) not in before
        ]
        facts["embeddings_held"] = sum(
            not table.is_meta and local(table).untyped_storage().nbytes() > 0 for table in tables
        )
        return models

    def queue_pairs(*args):
        before = collectives(device)
        with mock.patch.object(head, "score_tokens", score_tokens):
            metrics = real_run(*args)
        facts["collectives"] += collectives(device) - before
        return metrics

    with (
        mock.patch.object(summary, "_draw_curves"),  # slower than the run itself
        mock.patch.object(spreading, "fill", fill),
        mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", read),
        mock.patch.object(loop, "load_models", load_models) if keys.pop("count_models", False) else nullcontext(),
        mock.patch.object(steps, "queue_pairs", queue_pairs),
    ):
        dist_pref.train(dist_pref.Config(**keys))
    return facts


def evaluate(**keys):
    return dist_pref.evaluate(dist_pref.Config(**keys))


def check(**keys):
    return {"rows": [(*row, row.passes) for row in run_check(dist_pref.Config(**keys))]}


class Messages(logging.Handler):
    text = ""

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def main(folder):
    rank = int(os.environ["RANK"])
    if 0 < torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # Taken for separate hosts, NCCL ranks can share a card.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    logger = logging.getLogger("dist_pref")
    logger.setLevel(logging.INFO)
    results = {}
    for name, (function, arguments) in json.loads((folder / "jobs.json").read_text()).items():
        print(f"[rank{rank}] {name}", file=sys.stderr, flush=True)
        logger.handlers = [messages := Messages()]
        arguments = {
            key: value.format(rank=rank) if isinstance(value, str) else value for key, value in arguments.items()
        }
        linear = torch.nn.functional.linear
        try:
            job = pkgutil.resolve_name(function) if ":" in function else globals()[function]
            result = job(**arguments)
        except dist_pref.UsageError as error:
            result = {"error": str(error)}
        except Exception:  # it fails this job's tests, and leaves the other jobs their chance
            result = {"error": f"Crashed: {traceback.format_exc()}"}
            print(result["error"], file=sys.stderr, flush=True)
        results[name] = result | {"log": messages.text, "keeps_linear": torch.nn.functional.linear is linear}
    (folder / f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
