#!/usr/bin/env bash
# Runs a Slurm of two nodes with two GPUs each, out of FOLDER, until it is killed. It is to be the
# first process of new network, mount and PID namespaces, so that it reaches nothing and leaves
# nothing behind. Each node finds its own FOLDER/disks/NODE at FOLDER/local.
set -euo pipefail
folder=$1
PATH=$PATH:/usr/sbin:/sbin
cd "$folder"
(($$ == 1)) || { echo "run it under: unshare --net --pid --mount-proc --kill-child" >&2 && exit 2; }

# Slurm's address lookup fails with loopback alone.
ip link set lo up
ip link add near type veth peer name far
ip address add 10.0.0.1/24 dev near
ip link set near up
ip link set far up

echo "127.0.0.1 localhost $(hostname -s) node0 node1" >hosts
mount --bind hosts /etc/hosts

mkdir -p state local
head -c 128 /dev/urandom >munge.key
chmod 600 munge.key

# Slurm only numbers its GPUs by these files; the stand-in plays the cards.
mknod gpu0 c 1 3
mknod gpu1 c 1 5
echo "Name=gpu File=$folder/gpu[0-1]" >gres.conf

cat >slurm.conf <<END
ClusterName=tpload
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmdSpoolDir=$folder/spool/%n
TmpFS=$folder/tmp/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node0 Port=17000 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
NodeName=node1 Port=17001 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
export SLURM_CONF=$folder/slurm.conf

munged --foreground --force --key-file munge.key --socket "$folder/munge.socket" \
  --pid-file munged.pid --seed-file munge.seed &
until [[ -S munge.socket ]]; do sleep 0.1; done
slurmctld -D &
for node in node0 node1; do
  mkdir -p "disks/$node" "spool/$node" "tmp/$node"
  unshare --mount --uts sh -ec "hostname $node; mount --bind disks/$node local; slurmd -D -N $node" &
done
wait -n
