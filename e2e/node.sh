# node.sh NUMBER COUNT KUBECONFIG IMAGES CNI: join the hub's bridge and run one of COUNT nodes.
set -eu
number=$1 count=$2 kubeconfig=$3 images=$4 cni=$5
name=node-$number script_directory=$(dirname "$0")

run_on_hub() { nsenter --net=/proc/self/fd/9 "$@"; }
ip link add eth0 type veth peer name "$name" netns /proc/self/fd/9
run_on_hub ip link set "$name" master hub up
run_on_hub ip route add "10.79.$number.0/24" via "10.77.0.$number"
exec 9<&-
ip address add "10.77.0.$number/24" dev eth0
ip link set eth0 up
ip route add 10.78.0.0/24 dev eth0
for other in $(seq "$count"); do
    [ "$other" = "$number" ] || ip route add "10.79.$other.0/24" via "10.77.0.$other"
done

# The kubelet writes these sysctls, which are not namespaced, so bind-mount copies over them.
for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=/run/$(basename $setting)
    cat /proc/sys/$setting >"$copy"
    mount --bind "$copy" /proc/sys/$setting
done
mount --make-rshared /

mkdir /run/cni
cat >/run/cni/pods.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.79.$number.0/24"}}]}
JSON
cat >/run/containerd.toml <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$cni", conf_dir = "/run/cni"}
TOML
containerd --config /run/containerd.toml &
for archive in "$images"/*.tar; do ctr --connect-timeout 60s --namespace k8s.io images import "$archive"; done

sh "$script_directory/kube-proxy.sh" "$name" "$kubeconfig" &
exec kubelet --config "$script_directory/kubelet.yaml" --kubeconfig "$kubeconfig" --node-ip "10.77.0.$number"
