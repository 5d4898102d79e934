#!/bin/sh
# Installs the real programs that `make test-system` runs against, if any is missing.
set -eu
PATH="$PATH:/usr/sbin"

LLAMA_CPP=9222
llama_dir="$(cd "$(dirname "$0")/.." && pwd)/.tools/llama.cpp"

install_llama_cpp() {
    for record in "$llama_dir/conda-meta/llama.cpp-$LLAMA_CPP"-*.json; do
        [ ! -e "$record" ] || return 0
    done
    if command -v micromamba >/dev/null; then
        echo "==> Installing llama.cpp $LLAMA_CPP from conda-forge into .tools (about 1 GB)"
        rm -rf "$llama_dir"
        micromamba create --quiet --yes --prefix "$llama_dir" \
            --override-channels --channel conda-forge "llama.cpp=$LLAMA_CPP=cpu*"
    elif ! command -v llama-server >/dev/null; then
        echo "The proxy's tests need llama.cpp (build $LLAMA_CPP). Put either llama-server or" \
            "micromamba, which installs it, on PATH." >&2
        exit 1
    fi
}
install_llama_cpp

install_debian_packages() {
    missing=""
    for pair in git:git haproxy:haproxy promtool:prometheus chromium:chromium curl:curl \
        firefox-esr:firefox-esr buildah:buildah debootstrap:debootstrap; do
        command -v "${pair%%:*}" >/dev/null || missing="$missing ${pair##*:}"
    done
    [ -n "$missing" ] || return 0

    if ! command -v apt-get >/dev/null; then
        echo "The tests need these programs on PATH:$missing" >&2
        exit 1
    fi
    sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    echo "==> Installing with apt-get:$missing"
    $sudo apt-get update -qq
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
}
install_debian_packages

"$(dirname "$0")/install-deployment-programs.sh"
