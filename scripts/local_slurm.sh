#!/bin/bash
# A Slurm cluster on this machine for the tests. It listens on 127.0.0.1 and keeps everything in DIR.
#
#   apt-get install --no-install-recommends slurm-wlm munge
#   scripts/local_slurm.sh start DIR && export SLURM_CONF=DIR/slurm.conf
#   scripts/local_slurm.sh stop DIR
#
# The one machine appears as two nodes, so that jobs of several nodes can be tried too.
set -euo pipefail

[[ $# == 2 && $1 =~ ^(start|stop)$ ]] || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
dir=$(realpath -m "$2")
port=${LOCAL_SLURM_PORT:-16817}
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin

start() {
    mkdir -p "$dir"/{state,spool,log,run}
    chmod 755 "$dir" "$dir/run"
    cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthType=auth/munge
# With the default lifetime of a credential, a requeued job would wait two minutes.
AuthInfo=socket=$dir/run/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/slurmd-%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 1)) CPUs=8 RealMemory=16000
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=$((port + 2)) CPUs=8 RealMemory=16000
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=INFINITE State=UP
END
    [[ -f $dir/munge.key ]] || mungekey --create --keyfile "$dir/munge.key"
    munged --force --key-file "$dir/munge.key" --socket "$dir/run/munge.sock" --pid-file "$dir/run/munged.pid" \
        --log-file "$dir/log/munged.log" --seed-file "$dir/run/munged.seed"
    slurmctld -c
    slurmd -N node1
    slurmd -N node2
    for _ in {1..60}; do
        [[ $(sinfo --noheader --partition debug --format '%D %t' 2>/dev/null) == "2 idle" ]] && return
        sleep 0.5
    done
    tail -n 5 "$dir"/log/*.log >&2
    echo "Slurm did not start; the logs are in $dir/log" >&2
    stop
    exit 1
}

stop() {
    if [[ -f $dir/run/slurmctld.pid ]]; then
        timeout 10 scancel --user "$(id -un)" || true
        for _ in {1..80}; do
            [[ -z $(timeout 5 squeue --noheader 2>/dev/null) ]] && break
            sleep 0.5
        done
    fi
    for file in "$dir"/run/{slurmd-node1,slurmd-node2,slurmctld,munged}.pid; do
        [[ -f $file ]] || continue
        pid=$(<"$file")
        # After a reboot, the number in the file may belong to another program.
        [[ $(cat "/proc/$pid/comm" 2>/dev/null) =~ ^(slurmd|slurmctld|munged)$ ]] && kill "$pid"
        for _ in {1..50}; do
            grep -qs '^State:.[^Z]' "/proc/$pid/status" || break
            sleep 0.1
        done
        rm -f "$file"
    done
}

"$1"
