apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failSwapOn: false
# Only the hub can reach the kubelet.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
resolvConf: ""
volumePluginDir: /run/volume-plugins
# Deleted images cannot be pulled again, and memory is shared with the rest of the machine.
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
# A lower oomScoreAdj or a higher maxOpenFiles would need CAP_SYS_RESOURCE.
oomScoreAdj: 0
maxOpenFiles: 4096
