import os
import subprocess
import sys

import pytest
from support import need_program, network, read_table

SWEEP = ["-m", *network("misbehave"), "warm.mode=coverage", "model.networks.main.build.how=fine,kill"]

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/d.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES
"""

# Runs in a network namespace of its own, where there is nothing but loopback.
WITH_SLURM = """\
set -e
hostname localhost
ip link set lo up
# The resolver gives no IPv4 answer while 127.0.0.1 is the only address.
ip address add 127.0.0.2/8 dev lo
head -c 128 /dev/urandom > munge.key && chmod 600 munge.key && mkdir state spool
trap 'kill $(jobs -p); wait' EXIT
munged -F -f --socket="$PWD/munge.socket" --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed 2>munge.log &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D 2>/dev/null &
slurmd -D 2>/dev/null &
until sinfo -h -o %T 2>/dev/null | grep -q idle; do sleep 0.5; done
"$@"
"""


def statuses(shell):
    return [row["status"] for row in read_table(shell.latest / "summary.csv")]


def test_submitit_on_this_machine(shell):
    shell.run(*SWEEP, "hydra/launcher=submitit_local", code=1)
    assert statuses(shell) == ["ok", "failed"]


@pytest.mark.slow
def test_a_real_slurm_with_a_failed_point(shell):
    for program in ("slurmctld", "slurmd", "munged", "ip"):
        need_program(program)
    if os.getuid() or subprocess.run(["unshare", "-nu", "true"]).returncode:
        pytest.skip("a private Slurm needs root and a network namespace")
    conf = shell.write("slurm.conf", SLURM_CONF.format(folder=shell.folder))
    launcher = ["hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]
    command = ["unshare", "-nu", "timeout", "150", "bash", "-c", WITH_SLURM, "-", sys.executable, "-m", "runner"]
    environment = {**shell.env, "SLURM_CONF": str(conf), "PATH": f"{shell.env['PATH']}:/usr/sbin"}
    done = subprocess.run(
        [*command, *SWEEP, *launcher], cwd=shell.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "submitted as Slurm job" in done.stdout, done.stdout + done.stderr
    assert statuses(shell) == ["ok", "failed"]
    assert "SLURM_JOB_ID" in (shell.latest / "0" / "run.json").read_text()
