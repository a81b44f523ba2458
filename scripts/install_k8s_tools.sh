#!/usr/bin/env bash
# Puts the programs that `make test-k8s` needs into .tools.
set -euo pipefail
cd "$(dirname "$0")/.."
tools="$PWD/.tools"
export PATH="$tools/bin:$PATH"

has() { command -v "$1" >/dev/null; }
fail() { echo "$1; see docs/development.md" >&2; exit 1; }

[[ $(uname) == Linux ]] || fail "these tests need Linux's network namespaces"
for program in unshare nsenter ip; do
    PATH=$PATH:/usr/sbin has "$program" || fail "install util-linux and iproute2: $program is missing"
done

# The pinned versions are preferred. Without micromamba, those on PATH have to do.
packages=()
need() {
    [[ -x $tools/bin/$1 ]] || { ! has micromamba && has "$1"; } || packages+=("$2")
}
need kube-apiserver kubernetes-server=1.34.3
need kubectl kubernetes-client=1.34.3
need etcd etcd=3.4.16
need helm kubernetes-helm=4.2.0
need docker-compose docker-compose=5.5.1
need valkey-server valkey-server=9.1.0
if ((${#packages[@]})); then
    has micromamba || fail "install micromamba, or else ${packages[*]}"
    [[ -d $tools/conda-meta ]] && action=install || action=create
    micromamba "$action" --quiet --yes --prefix "$tools" --channel conda-forge "${packages[@]}"
fi

# conda-forge's Prometheus lacks promtool. Installing Debian's would start a server, so unpack it.
if ! has promtool; then
    has apt-get || fail "install promtool, which comes with Prometheus"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus ||
        fail "cannot download promtool: run apt-get update, or install it"
    dpkg-deb --extract ./*.deb .
    install -D usr/bin/promtool "$tools/bin/promtool"
fi
