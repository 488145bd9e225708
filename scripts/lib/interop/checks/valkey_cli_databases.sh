# valkey-cli reshards a cluster that has keys in several databases, and redis-cli stops without stranding any.
# needs: nothing

source "$(dirname "$0")/../support.sh"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

valkey_cli=$KEELKV_TOOLS/valkey/bin/valkey-cli
at() { redis-cli -p "${ports[$1]}" "${@:2}"; }
ports=()
for _ in 0 1 2; do
    start_server "$KEELKV_BIN" "$folder" --cluster-enabled yes --cluster-port "$(free_port)" --cluster-databases 3
    ports+=("$server_port")
done
expect "All 16384 slots covered" "$valkey_cli" --cluster create "${ports[@]/#/127.0.0.1:}" --cluster-yes
for db in 0 1 2; do
    expect OK at 0 -n "$db" set '{06S}key' "value$db" # in slot 0
done

reshard=(--cluster reshard "127.0.0.1:${ports[0]}" --cluster-from "$(at 0 cluster myid)"
    --cluster-to "$(at 1 cluster myid)" --cluster-slots 2 --cluster-yes)
expect "Can't assign hashslot 0" bash -c '! redis-cli "$@"' - "${reshard[@]}"
expect OK at 0 cluster setslot 0 stable
expect "Moving slot 1" "$valkey_cli" "${reshard[@]}"
for db in 0 1 2; do
    expect "value$db" at 1 -n "$db" get '{06S}key'
done
