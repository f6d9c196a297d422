# shellcheck shell=bash
# What the trials share: running nodes, and judging answers.

READY_SECONDS_MAX=60

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# Runs `ringkv dev` or `ringkv serve` until `stop`, or the script's end. Returns once it is ready.
start() {
    local output line
    exec {output}< <(exec "$@" 2>nodes.log)
    running=$!
    trap 'kill "$running" 2>/dev/null && wait "$running"' EXIT
    if ! read -r -t "$READY_SECONDS_MAX" -u "$output" line || [[ $line != ready* ]]; then
        fail "$* did not start: $(<nodes.log)"
    fi
}

stop() {
    trap - EXIT
    kill "$running"
    wait "$running" || fail "the nodes did not stop cleanly: $(<nodes.log)"
}

# Its arguments are the program.
store_and_read() {
    "$@" put greeting hello
    read_back "$@"
}

read_back() {
    [[ $("$@" get greeting) == hello ]] || fail "$* did not read back what was stored"
}

# Points the commands at a secure node, by its data directory.
be_admin_of() {
    RINGKV_TOKEN=$(<"$1/admin.token")
    export RINGKV_TOKEN RINGKV_CA_FILE=$1/ca.pem
}
