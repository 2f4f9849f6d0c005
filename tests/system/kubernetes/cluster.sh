#!/usr/bin/env bash
# A one-node Kubernetes for tests, with no Docker and no registry. Needs root, on Debian or Ubuntu.
#
#   cluster.sh install TOOLS               put the programs in the folder TOOLS (needs micromamba)
#   cluster.sh run TOOLS WORK [IMAGE...]   run, with those image archives, until stdin closes
#
# `run` prints "ready" when pods can start. The cluster has network, mount, process and cgroup
# namespaces of its own: reach it with `nsenter --net=WORK/net`, and WORK/kubeconfig. Afterwards
# only WORK/logs is left.
set -euo pipefail

NODE_IP=10.77.0.1
PODS=10.78.0.0/24
SERVICES=10.79.0.0/24

install() {
    apt-get update -qq
    command -v ip iptables openssl | wc -l | grep -qx 3 ||
        apt-get install -y -qq --no-install-recommends iproute2 iptables openssl
    micromamba create -y -q -p "$tools" -c conda-forge \
        kubernetes-server=1.34 kubernetes-client=1.34 coredns
    # Unpacked, not installed: these packages would start services on the machine.
    mkdir "$tools/debs" && cd "$tools/debs"
    apt-get download -qq etcd-server containerd runc containernetworking-plugins busybox-static
    for deb in *.deb; do dpkg -x "$deb" "$tools"; done
    rm -r "$tools/debs"
}

run() {
    mkdir "$work" "$work/logs"
    cgroups=()
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        cgroups=("/sys/fs/cgroup/miniserve-test-$$")
    else
        # Below our own, so that whatever limits this script also limits the pods.
        while IFS=: read -r _ controllers path; do
            mount=/sys/fs/cgroup/${controllers#name=}
            [[ -z $controllers || ! -d $mount ]] || cgroups+=("$mount${path%/}/miniserve-test-$$")
        done </proc/self/cgroup
    fi
    trap clean EXIT
    trap exit INT TERM
    for group in "${cgroups[@]}"; do
        mkdir "$group"
        for file in cpuset.cpus cpuset.mems; do
            [[ $group != */cpuset/* ]] || cat "$group/../$file" >"$group/$file"
        done
    done
    # When the first process of the new process namespace ends, the kernel kills all the others.
    (
        for group in "${cgroups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
        exec unshare --net --mount --uts --ipc --cgroup --pid --mount-proc --kill-child \
            "$0" inside "$tools" "$work" "$@"
    ) <&0 &
    ln -s "/proc/$!/ns/net" "$work/net"
    wait $!
}

clean() {
    jobs -pr | xargs -r kill -KILL
    for group in "${cgroups[@]}"; do
        [[ ! -d $group ]] || retry find "$group" -depth -type d -exec rmdir {} +
    done
    find "$work" -mindepth 1 -maxdepth 1 ! -name logs -exec rm -rf --one-file-system {} +
}

retry() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "still failing: $*; see $work/logs" >&2 && return 1; }
        sleep 0.3
    done
}

daemon() { "$@" >"$work/logs/$1.log" 2>&1 </dev/null & }

isolate() {
    hostname node
    for folder in /run /var/lib /var/log; do
        mkdir -p "$work/private$folder"
        mount --bind "$work/private$folder" "$folder"
    done
    mount -t sysfs sysfs /sys
    if grep -q '^[1-9]' /proc/self/cgroup; then
        mount -t tmpfs tmpfs /sys/fs/cgroup
        for controllers in $(cut -d: -f2 /proc/self/cgroup); do
            mkdir "/sys/fs/cgroup/${controllers#name=}"
            mount -t cgroup -o "${controllers/#name=/none,name=}" cgroup \
                "/sys/fs/cgroup/${controllers#name=}"
        done
    else
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        mkdir /sys/fs/cgroup/init
        echo 1 >/sys/fs/cgroup/init/cgroup.procs
    fi
    # The kubelet sets these for the whole machine, unless it finds the values that it wants.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p "$work/private")
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /

    ip link set lo up
    ip link add node type bridge
    ip address add $NODE_IP/32 dev node
    ip link set node up
    ip route add $SERVICES dev node
    echo 1 >/proc/sys/net/ipv4/ip_forward
}

configure() {
    openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=kubernetes \
        -addext "subjectAltName=IP:$NODE_IP,IP:${SERVICES%0/*}1" 2>/dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >tokens.csv
    cat >kubeconfig <<END
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
users: [{name: admin, user: {token: "$token"}}]
clusters:
- {name: test, cluster: {server: "https://$NODE_IP:6443", certificate-authority: $work/cert.pem}}
END
    mkdir cni volume
    cat >cni/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "$PODS", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$tools/usr/lib/cni", conf_dir = "$work/cni"}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
failSwapOn: false
syncFrequency: 3s
protectKernelDefaults: true
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
volumePluginDir: $work/volume-plugins
END
    cat >Corefile <<END
cluster.local {
    bind $NODE_IP
    kubernetes {
        kubeconfig $work/kubeconfig
    }
}
END
    cat >volume.yaml <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: volume}
spec:
  capacity: {storage: 20Gi}
  accessModes: [ReadWriteOnce]
  local: {path: $work/volume}
  nodeAffinity:
    required:
      nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]}]
END
}

inside() {
    export PATH=$tools/bin:$tools/usr/bin:$tools/usr/sbin:$PATH:/usr/sbin
    export KUBECONFIG=$work/kubeconfig HOME=$work
    unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    cd "$work"
    isolate
    configure
    daemon etcd --data-dir etcd --unsafe-no-fsync
    daemon containerd --config containerd.toml
    daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_IP \
        --service-cluster-ip-range $SERVICES --tls-cert-file cert.pem --tls-private-key-file key.pem \
        --token-auth-file tokens.csv --authorization-mode RBAC \
        --enable-admission-plugins OwnerReferencesPermissionEnforcement \
        --kubelet-preferred-address-types InternalIP --service-account-issuer test \
        --service-account-key-file key.pem --service-account-signing-key-file key.pem
    retry ctr version
    for image; do ctr --namespace k8s.io images import "$image" >>logs/import.log; done
    retry kubectl get --raw /readyz
    daemon kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
        --root-ca-file cert.pem --flex-volume-plugin-dir volume-plugins
    daemon kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
    daemon kubelet --kubeconfig kubeconfig --config kubelet.yaml --node-ip $NODE_IP
    daemon coredns -conf Corefile
    retry kubectl wait --for condition=Ready node/node
    # The zeros leave the machine's connection tracking as it is.
    daemon kube-proxy --kubeconfig kubeconfig --cluster-cidr $PODS --conntrack-max-per-core 0 \
        --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
    retry kubectl get serviceaccount default
    kubectl apply -f volume.yaml >/dev/null
    echo ready
    cat >/dev/null
}

case ${1-}:$# in
install:2) tools=$(realpath -m "$2") && install ;;
run:[3-9] | inside:[3-9])
    tools=$(realpath "$2") work=$(realpath -m "$3")
    "$1" "${@:4}"
    ;;
*) sed -n '2,9s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
