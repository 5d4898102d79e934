#!/bin/sh
# Installs what tests/deployment needs into .tools: Helm, Compose, and a Debian to build images on.
set -eu
PATH="$PATH:/usr/sbin"

HELM=4.2.0
COMPOSE=5.5.1
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

install_helm_and_compose() {
    records="$tools/deployment/conda-meta"
    if ls "$records/kubernetes-helm-$HELM"-* "$records/docker-compose-$COMPOSE"-* >/dev/null 2>&1; then
        return 0
    fi
    if command -v micromamba >/dev/null; then
        echo "==> Installing Helm $HELM and Compose $COMPOSE from conda-forge into .tools"
        rm -rf "$tools/deployment"
        micromamba create --quiet --yes --prefix "$tools/deployment" --override-channels \
            --channel conda-forge "kubernetes-helm=$HELM" "docker-compose=$COMPOSE"
    elif ! command -v helm >/dev/null || ! command -v docker-compose >/dev/null; then
        echo "The deployment tests need helm and docker-compose. Put either them or micromamba," \
            "which installs them, on PATH." >&2
        exit 1
    fi
}

make_base_image() {
    [ ! -e "$tools/debian.tar" ] || return 0
    echo "==> Making a Debian with Python in .tools, to build the images on"
    sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    work=$(mktemp -d)
    trap '$sudo rm -rf --one-file-system "$work"' EXIT
    if ! $sudo debootstrap --variant=minbase --include=python3-pip bookworm "$work/root" >"$work/log" 2>&1; then
        tail -n 20 "$work/log" >&2
        exit 1
    fi
    # Every build copies the whole tree. Like the official bases, this one lets pip install.
    $sudo tar --create --directory "$work/root" --exclude=EXTERNALLY-MANAGED --exclude='./dev/*' \
        --exclude='./var/cache/apt/*' --exclude='./var/lib/apt/lists/*' \
        --exclude=./usr/share/doc --exclude=./usr/share/locale --exclude=./usr/share/man \
        --exclude=./usr/share/zoneinfo . >"$tools/debian.tar.partial"
    mv "$tools/debian.tar.partial" "$tools/debian.tar"
}

mkdir -p "$tools"
install_helm_and_compose
make_base_image
