# kube-proxy.sh NODE KUBECONFIG. The zero values stop kube-proxy from changing machine-wide settings.
exec kube-proxy --hostname-override "$1" --kubeconfig "$2" --masquerade-all --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
