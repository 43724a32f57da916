#!/usr/bin/env bash
# A host's own limits are found before a node runs into them. It changes control groups, huge pages
# and file attributes, so it runs in a guest: limits.sh KV_SERVER SOAK
set -euo pipefail
server=$1 soak=$2
cd /tmp
kv() { (exec -a kv "$soak" "$@"); }
node() { exec "$server" --listen 127.0.0.1:0 --transport tcp --log error "$@"; }
refused() { timeout 60 "${as[@]}" "$server" --listen 127.0.0.1:0 --transport tcp "$@"; }
as=()

# expect STATUS WORDS COMMAND...
expect() {
    local status=0 said
    said=$("${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $said == *"$2"* ]] && return
    echo "${*:3}: wanted status $1 and \"$2\", got $status and: $said"
    exit 1
}

# Runs a command in the background until it is ready, and leaves its id and first line.
start() {
    rm -f ready && mkfifo ready
    "$@" >ready &
    started=$!
    read -r line <ready
}
stop() { kill "$started" && wait "$started"; }

# Snapshots that may not be replaced.
mkdir -m 1777 sticky && install -m 666 /dev/null sticky/snap
cp "$server" anyones && as=(setpriv --reuid 65534 --regid 65534 --clear-groups)
server=/tmp/anyones expect 2 "sticky folder" refused --size 4MiB --snapshot sticky/snap
as=() && rm anyones
touch fixed && chattr +i fixed
expect 2 immutable refused --size 4MiB --snapshot fixed

# Too few huge pages are set aside, and the kernel makes none.
echo deny >/sys/kernel/mm/transparent_hugepage/shmem_enabled
echo 8 >/proc/sys/vm/nr_hugepages
expect 0 "warn huge pages" kv doctor --size 64MiB
expect 0 "ok   huge pages" kv doctor --size 16MiB
start node --size 16MiB
expect 0 huge-pages=yes echo "$line"
expect 0 "warn huge pages" kv doctor --size 16MiB
stop
echo 0 >/proc/sys/vm/nr_hugepages

# The limit is on the group above the node's own.
mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/outer/inner
echo 128M >/sys/fs/cgroup/outer/memory.max
echo $$ >/sys/fs/cgroup/outer/inner/cgroup.procs
expect 1 "FAIL memory" kv doctor --size 128MiB
expect 2 "control group" refused --size 128MiB
start node --size 72MiB --region /dev/shm/region
expect 1 "FAIL memory" kv doctor --size 72MiB
expect 2 "control group" refused --size 72MiB
stop

# A region that exists is counted once.
expect 1 "FAIL memory" kv doctor --size 72MiB --region /dev/shm/other
expect 0 "room for 72 MiB" kv doctor --region /dev/shm/region
start node --region /dev/shm/region
stop
expect 0 "oom_kill 0" cat /sys/fs/cgroup/outer/memory.events
echo all checked
