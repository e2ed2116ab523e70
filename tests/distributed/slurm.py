"""A real Slurm cluster on the two test hosts, which nothing else can reach."""

import os
import shutil
import time
from contextlib import contextmanager

import pytest

from tests.distributed.hosts import IPV4, NAMES
from tests.launching import finish

SETTINGS = """\
ClusterName=test
SlurmctldHost={names[0]}({addresses[0]})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName={names[0]} NodeAddr={addresses[0]} Sockets=1 CoresPerSocket={cpus}
NodeName={names[1]} NodeAddr={addresses[1]} Sockets=1 CoresPerSocket={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


@contextmanager
def cluster(hosts, folder):
    """Yields a function that runs a command on the first node."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Slurm: slurmctld, slurmd and slurm-client")
    if any(name.startswith("SLURM_") for name in os.environ):
        pytest.skip("the tests are themselves a job of another Slurm")
    file = folder / "slurm.conf"
    file.write_text(SETTINGS.format(names=NAMES, addresses=IPV4, folder=folder, cpus=os.cpu_count()))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, and v2 would ask systemd for one
    for name in NAMES:
        (folder / name).mkdir()

    def run(*command, **environment):
        return finish(hosts[0].start(command, SLURM_CONF=file, **environment), timeout=300)

    daemons = [hosts[0].start(["slurmctld", "-D"], SLURM_CONF=file)]
    daemons += [host.start(["slurmd", "-D"], SLURM_CONF=file) for host in hosts]
    try:
        deadline = time.monotonic() + 120
        while run("sinfo", "--noheader", "--Node", "--format=%t").stdout.split() != ["idle", "idle"]:
            for daemon in daemons:
                assert daemon.poll() is None and time.monotonic() < deadline, finish(daemon, 1).stderr
            time.sleep(0.2)
        yield run
    finally:
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
