# Run as root in a guest, by cards.rs, with the paths of the node and of soak.
set -euo pipefail
[[ -f /run/job/command ]] || { echo "this changes devices, and is only for a guest"; exit 2; }
mkdir -m 777 /tmp/bin /tmp/shared
cp "$1" /tmp/bin/kv-server && cp "$2" /tmp/bin/kv && chmod 755 /tmp/bin/*
chmod 666 /dev/infiniband/*
PATH=/tmp/bin:$PATH
cd /tmp
as() { setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"; }

# The exit status and some words of the output, then the command.
expect() {
    local status=0 output
    output=$("${@:3}" 2>&1) || status=$?
    [[ $status == "$1" && $output == *"$2"* ]] || { echo "${*:3} gave $status: $output"; exit 1; }
}
await() { for _ in $(seq 300); do "$@" &>/dev/null && return; sleep 0.2; done; "$@"; }
both_say() {
    expect 1 "$1" "${@:2}" kv doctor --transport rdma --size 16MiB
    expect 2 "$1" "${@:2}" kv-server --transport rdma --size 16MiB
}

expect 0 "they work on rxe0" as 1000 kv doctor --size 16MiB
setpriv --reuid 1000 --regid 1000 --clear-groups kv-server --size 16MiB \
    --listen 127.0.0.1:7001 &
setpriv --reuid 1000 --regid 1000 --clear-groups kv-server --size 16MiB \
    --listen 127.0.0.1:7002 --transport shm --socket /tmp/shared/socket &
await kv ready --server 127.0.0.1:7001
await kv ready --server /tmp/shared/socket
expect 0 1 as 1001 kv incr count --server 127.0.0.1:7001 --transport rdma --timeout 60s
contained=(unshare --net --pid --fork --mount-proc setpriv --reuid 1001 --regid 1001 --clear-groups)
expect 0 1 "${contained[@]}" kv incr count --server /tmp/shared/socket --transport shm --timeout 60s

both_say "ulimit -l unlimited" as 1000 prlimit --memlock=1048576
chmod 600 /dev/infiniband/*
both_say "/dev/infiniband" as 1000
ip link set eth0 down
await grep -q DOWN /sys/class/infiniband/rxe0/ports/1/state
# A node waits for its port, and is not ready meanwhile.
unready() { [[ $(kv ready --server "$1" 2>&1) == *"$2"* ]]; }
expect 1 "bring its network interface up" kv doctor --transport rdma --size 16MiB
kv-server --transport rdma --size 16MiB --listen 127.0.0.1:7003 &
await unready 127.0.0.1:7003 "bring its network interface up"
expect 0 2 kv incr count --server 127.0.0.1:7001 --timeout 60s
kill $(jobs -p)
wait
rdma link delete rxe0
both_say "load the card's driver" env
expect 0 "warn device" kv doctor --size 16MiB
echo "all checked"
