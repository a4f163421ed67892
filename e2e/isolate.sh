# isolate.sh NAME COMMAND...: run COMMAND as the isolated host NAME, in six new namespaces and a child cgroup.
# File descriptor 9 is left open on the parent network namespace.
set -eu
name=$1

if [ $$ != 1 ]; then
    while IFS=: read -r _ controllers path; do
        [ -n "$controllers" ] || continue
        parent=/sys/fs/cgroup/${controllers#name=}$path
        mkdir "$parent/$name"
        if [ "$controllers" = cpuset ]; then
            for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$parent/$name/$file"; done
        fi
        echo $$ >"$parent/$name/cgroup.procs"
    done <<CGROUPS
$(cat /proc/self/cgroup)
CGROUPS
    exec 9</proc/self/ns/net
    exec unshare --net --mount --pid --uts --ipc --cgroup --mount-proc --kill-child sh "$0" "$@"
fi

shift
echo "$name" >/proc/sys/kernel/hostname
# Fresh mounts expose only this host's links and cgroups.
mount -t sysfs sysfs /sys
mount -t tmpfs cgroups /sys/fs/cgroup
for controllers in $(cut -d: -f2 /proc/self/cgroup); do
    directory=/sys/fs/cgroup/${controllers#name=}
    mkdir "$directory"
    case $controllers in name=*) controllers=none,$controllers ;; esac
    mount -t cgroup -o "$controllers" cgroup "$directory"
done
for directory in /run /var/lib /var/log; do mount -t tmpfs state $directory; done
mkdir /run/bin
for suffix in "" -save -restore; do
    for tool in iptables ip6tables; do ln -s "$(command -v $tool-legacy$suffix)" /run/bin/$tool$suffix; done
done
ip link set lo up
echo 1 >/proc/sys/net/ipv4/ip_forward
# As PID 1, the shell reaps orphans while it waits.
"$@" &
wait $!
