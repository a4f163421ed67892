# hub.sh COMMAND...: set up the control plane's host, which has no external route, then run COMMAND on it.
set -eu
exec 9<&-
mount -t tmpfs shm /dev/shm
echo "nameserver 127.0.0.1" >/run/resolv.conf
mount --bind /run/resolv.conf /etc/resolv.conf
ip link add hub type bridge
ip address add 10.77.0.254/24 dev hub
ip link set hub up
# A Service address needs a route before kube-proxy's rules can redirect it.
ip route add 10.78.0.0/24 dev hub
TMPDIR=/dev/shm exec "$@"
