"""Jobs on two hosts whose own names resolve to loopback, by hand and under a real Slurm."""

import json
import os
import sys

import pytest
import yaml

import dist_pref
from tests import tiny
from tests.distributed import slurm
from tests.distributed.hosts import IPV4, IPV6, NAMES, two_hosts
from tests.launching import finish
from tests.parity import PLAIN_SGD, assert_equals_oracle

pytestmark = pytest.mark.second_tier
ROWS = tiny.random_rows(13)


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def submit(hosts, tmp_path_factory):
    with slurm.cluster(hosts, tmp_path_factory.mktemp("slurm")) as run:
        yield run


@pytest.fixture
def config_file(tmp_path, model_pair):
    paths = {"dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": str(tmp_path / "out")}
    keys = PLAIN_SGD | model_pair() | paths | {"use_cpu": True, "per_device_train_batch_size": 2, "ddp_timeout": 120}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    return file


def test_every_gloo_group_takes_the_interface_that_leads_to_the_other_host(hosts):
    def cases(rank):
        return {
            "name": {"address": NAMES[0]},
            "IPv4": {"address": IPV4[0]},
            "IPv6": {"address": IPV6[0]},
            "user's": {"address": NAMES[0], "setting": f"six{rank}"},
            "user's on one host": {"address": NAMES[0], "setting": "four1" if rank else ""},
            "caller's group": {"address": NAMES[0], "callers_interface": f"six{rank}"},
        }

    ranks = [
        host.start(
            [sys.executable, "-m", "tests.distributed.jobs.joining", json.dumps(cases(rank))], RANK=rank, WORLD_SIZE=2
        )
        for rank, host in enumerate(hosts)
    ]
    for rank, result in enumerate([finish(process, 200) for process in ranks]):
        assert result.returncode == 0, result.stderr[-3000:]
        links = dict.fromkeys(cases(rank), "four") | {"IPv6": "six", "user's": "six"}
        assert json.loads(result.stdout.splitlines()[-1]) == {name: [f"{links[name]}{rank}", 6] for name in links}


def test_the_slurm_script_trains_on_two_nodes(submit, config_file, tmp_path):
    job = ["--nodes", 2, "--output", log := tmp_path / "log", "launch/slurm.sh", "train", config_file]
    assert submit("sbatch", "--wait", *job, PROCESSES=1).returncode == 0, log.read_text()[-3000:]
    assert log.read_text().count("Backend: ddp, 2 x cpu") == 1
    assert_equals_oracle(dist_pref.Config.from_file(config_file), ROWS, ranks=2)


@pytest.mark.parametrize(
    "options, environment",
    [
        ([], {"SLURM_CPU_BIND": "cores"}),
        (["--cpus-per-task", 1], {"SRUN_CPUS_PER_TASK": 1}),
        (["--ntasks-per-node", os.cpu_count()], {"SLURM_EXACT": 1}),
    ],
    ids=["binding", "one CPU per task", "many tasks"],
)
def test_the_slurm_script_gives_one_torchrun_all_of_a_nodes_cpus(submit, tmp_path, options, environment):
    (tmp_path / "torchrun").write_text("#!/bin/sh\nunset OMP_NUM_THREADS; nproc\n")
    (tmp_path / "torchrun").chmod(0o755)
    environment = environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PROCESSES": 8}
    job = ["--nodes", 1, "--exclusive", "--ntasks-per-node", 1, *options]  # salloc does not wait for the scheduler
    result = submit("salloc", *job, "bash", "launch/slurm.sh", **environment)
    assert result.stdout.split() == [str(len(os.sched_getaffinity(0)))], result.stderr


def test_sruns_bare_tasks_train_as_one_job(submit, config_file):
    tasks = ["--nodes", 2, "--ntasks", 3, "--distribution", "cyclic", "--overcommit", "--kill-on-bad-exit"]
    result = submit("srun", *tasks, sys.executable, "-m", "dist_pref", "train", config_file, "--backend", "fsdp2")
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count("Backend: ") == result.stderr.count("Backend: fsdp2, 3 x cpu") == 1
    assert_equals_oracle(dist_pref.Config.from_file(config_file), ROWS, ranks=3)


def test_a_sweep_under_srun_is_not_taken_for_one_job(submit):
    code = (
        "import os; from dist_pref.backends.choice import EngineOptions, start_backend;"
        "start_backend(EngineOptions(use_cpu=True, learning_rate=os.environ['SLURM_PROCID']), int)"
    )
    result = submit("srun", "--nodes", 1, "--ntasks", 2, "--overcommit", sys.executable, "-c", code)
    assert result.stderr.count("configs differ in learning_rate. For a separate run in each task, set WORLD_SIZE") == 2


def test_one_process_in_an_allocation_of_several_tasks_runs_alone(submit, tmp_path):
    count = tmp_path / "count"
    count.write_text(
        f"#!{sys.executable}\nfrom dist_pref.parallel.launcher import launched_processes\n"
        "print('processes:', launched_processes())"
    )
    count.chmod(0o755)
    tasks = "--nodes 1 --ntasks 2 --overcommit"
    # The job is submitted from a step, as when a run queues its successor, and so has that step's variables.
    batch = f"sbatch {tasks} --output {tmp_path}/log --job-name next {count}"
    submit("srun", *tasks.split(), "sh", "-c", f'[ "$SLURM_PROCID" = 1 ] || {batch}')
    shell = f"srun {tasks} --job-name next --dependency singleton --pty sh -c '! [ -t 0 ] || {count}; true'"
    typed = submit("script", "--quiet", "--command", shell, "/dev/null")
    assert "processes: 1" in typed.stdout, typed.stdout
    assert (tmp_path / "log").read_text() == "processes: 1\n"
