# What the checks that are shell scripts share.

# expect TEXT COMMAND...: the command succeeds and prints that text.
expect() {
    local output
    if ! output=$("${@:2}" 2>&1) || [[ $output != *"$1"* ]]; then
        printf '%s\nshould have printed: %s\nbut printed: %s\n' "${*:2}" "$1" "$output"
        exit 1
    fi
}

# eventually TEXT COMMAND...: the same, within ten seconds.
eventually() {
    for _ in {1..100}; do
        (expect "$@") >/dev/null && return
        sleep 0.1
    done
    expect "$@"
}

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# start_server PROGRAM FOLDER SETTING...: runs a server until the check ends, and sets server_port.
start_server() {
    server_port=$(free_port)
    "$1" --port "$server_port" --bind 127.0.0.1 --dir "$(mktemp -d "$2/server.XXXX")" --save "" "${@:3}" >/dev/null &
    eventually "process_id:$!" redis-cli -p "$server_port" info server
}
