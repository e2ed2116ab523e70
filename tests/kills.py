"""Kills a rank of a two-rank run at seeded moments, starts the same command again, and compares with an unbroken run.

python -m tests.kills fsdp2 zero3 --kills 20
"""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

import dist_pref
from tests import tiny
from tests.launching import Ranks, finish, fork, free_port
from tests.parity import assert_same_run

STEPS_FOR_EACH_KILL = 8


def launch(config_file, restarts=0):
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", restarts]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, *rendezvous]
    return fork([*torchrun, "-m", "dist_pref", "train", config_file])


def stamp(path):
    """The name may be a pattern."""
    with suppress(FileNotFoundError):
        return max((found.stat().st_mtime_ns for found in path.parent.glob(path.name)), default=None)


def wait_for_change(path, process):
    before, deadline = stamp(path), time.monotonic() + 300
    while stamp(path) in (before, None):
        assert process.poll() is None and time.monotonic() < deadline, finish(process, 1).stderr[-3000:]
        time.sleep(0.001)


def kill_a_rank(process, output, rng):
    """Returns whether a checkpoint was being written."""
    wait_for_change(output / "dist_pref.yaml", process)  # each start writes it, just before its first step
    if rng.random() < 0.5:
        wait_for_change(output / ".checkpoint-partial-*", process)
        time.sleep(rng.uniform(0, 0.02))
    else:
        time.sleep(rng.uniform(0, 0.4))
    rng.choice(psutil.Process(process.pid).children()).kill()
    return any(output.glob(".checkpoint-partial-*"))


def assert_survives(folder, backend, kills, two_ranks, by_torchrun=False):
    """Returns how many of the kills came during a save."""
    keys = {
        "model_name_or_path": tiny.save_model(folder / "model"),
        "dataset_name": tiny.write_rows(folder / "rows.jsonl", tiny.random_rows(30)),
        "backend": backend,
        "use_cpu": True,
        "learning_rate": 1e-4,
        "per_device_train_batch_size": 2,
        "max_steps": STEPS_FOR_EACH_KILL * (kills + 2),
        "logging_steps": 3,
        "save_steps": 2,
        "save_total_limit": 2,
        "resume_from_checkpoint": True,
        "disable_tqdm": True,
    }
    unbroken, broken = folder / "unbroken.yaml", folder / "broken.yaml"
    for file in (unbroken, broken):
        file.write_text(yaml.safe_dump(keys | {"output_dir": str(file.with_suffix(""))}))
    rng, in_saves, process = random.Random(0), 0, launch(broken, kills * by_torchrun)
    for _ in range(kills):
        in_saves += kill_a_rank(process, broken.with_suffix(""), rng)
        if not by_torchrun:
            assert finish(process, 120).returncode
            process = launch(broken)
    assert (result := finish(process, 300)).returncode == 0, result.stderr[-3000:]
    two_ranks.run("train", **yaml.safe_load(unbroken.read_text()))
    assert_same_run(*map(dist_pref.Config.from_file, (broken, unbroken)))
    return in_saves


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    for backend in arguments.backends:
        with tempfile.TemporaryDirectory() as scratch, Ranks() as ranks:
            in_saves = assert_survives(Path(scratch), backend, arguments.kills, ranks)
        print(
            f"{backend}: {arguments.kills} kills, {in_saves} during a save; weights and metrics are the unbroken run's."
        )
