#!/usr/bin/env bash
# Starts a Slurm of one node, with its files in a new folder. Run it as root, on a machine that has no Slurm running:
#   apt-get install slurm-wlm munge && tests/slurm/one-node.sh /tmp/slurm && export SLURM_CONF=/tmp/slurm/slurm.conf
set -euo pipefail
mkdir "$1"
home=$(realpath "$1")
node=$(hostname -s)
export SLURM_CONF=$home/slurm.conf

mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge.socket" --pid-file "$home/munged.pid" \
    --log-file "$home/munged.log" --seed-file "$home/munged.seed"

cat > "$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$node(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
CONF
slurmctld
slurmd
echo "To stop it: scontrol shutdown; kill \$(cat $home/munged.pid)"
