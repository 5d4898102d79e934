#!/bin/sh
# Runs `inferpulse "$@"` on every interface, under an init.
set -eu

host="" port="" scheme=http previous="" alone=""
case "${SGLANG_RUST_SERVER:-}" in "" | 0 | [FfNn]*) ;; *) alone=1 ;; esac
for word in "$@"; do
    case "$previous" in
        --host) host=$word ;;
        --port) port=$word ;;
    esac
    case "$word" in
        --host=*) host=${word#*=} ;;
        --port=*) port=${word#*=} ;;
        --ssl[-_]certfile*) scheme=https ;;
        --grpc | --headless) alone=1 ;;
    esac
    previous=$word
done
# With no arguments at all, the command's own message says what is missing.
if [ $# -gt 1 ]; then
    [ -n "$host" ] || set -- "$@" --host "${host:=0.0.0.0}"
    [ -n "$port" ] || set -- "$@" --port "${port:=8000}"
fi
# With the engine alone, our routes are on the admin port.
if [ -n "$alone" ] && [ -n "${INFERPULSE_ADMIN_PORT:-}" ]; then
    export INFERPULSE_ADMIN_HOST="${INFERPULSE_ADMIN_HOST:-$host}"
    scheme=http host=$INFERPULSE_ADMIN_HOST port=$INFERPULSE_ADMIN_PORT
fi

temporary=${TMPDIR:-/tmp}
# The health check runs apart from us, and learns here where to ask.
if ! echo "$scheme $host $port" >"$temporary/inferpulse-address"; then
    echo "inferpulse: $temporary is not writable. Mount a tmpfs there, or set TMPDIR." >&2
    exit 1
fi
if [ -d "${INFERPULSE_STATE_DIR:-}" ] && [ ! -w "$INFERPULSE_STATE_DIR" ]; then
    echo "inferpulse: user $(id -u) cannot write to $INFERPULSE_STATE_DIR," \
        "so no history, incident or generated token can be kept there." >&2
fi

# A token for a scraper that mounts the same volume, and runs as another user.
if [ -n "${METRICS_TOKEN_FILE:-}" ]; then
    [ -s "$METRICS_TOKEN_FILE" ] ||
        (umask 022 && python3 -c 'import secrets; print(secrets.token_urlsafe(32))' >"$METRICS_TOKEN_FILE")
    INFERPULSE_METRICS_TOKEN=$(cat "$METRICS_TOKEN_FILE")
    export INFERPULSE_METRICS_TOKEN
fi

# As process 1, Python would ignore SIGTERM until it has a handler, and would leave zombies.
# Only the server gets the signal: the engine's processes must work on through the drain.
exec dumb-init --single-child -- inferpulse "$@"
