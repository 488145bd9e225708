# redis-cli grows, reshards, repairs, backs up and shrinks a cluster, and imports a Redis into it.
# needs: nodes

read -ra ports <<<"$KEELKV_PORTS"
seed=127.0.0.1:${ports[0]}
source "$(dirname "$0")/../support.sh"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

at() { redis-cli -p "${ports[$1]}" "${@:2}"; }
id() { at "$1" cluster myid; }
whole() {
    eventually "$1 keys in" redis-cli --cluster check "$seed"
    eventually "All nodes agree" redis-cli --cluster check "$seed"
}

expect "All 16384 slots covered" redis-cli --cluster create $(printf '127.0.0.1:%s ' "${ports[@]:0:3}") --cluster-yes
for n in {1..3000}; do echo "set key$n value$n"; done | at 0 -c >/dev/null

expect "New node added correctly" redis-cli --cluster add-node "127.0.0.1:${ports[3]}" "$seed"
whole 3000
eventually "cluster_known_nodes:4" at 3 cluster info
expect "New node added correctly" redis-cli --cluster add-node "127.0.0.1:${ports[4]}" "$seed" \
    --cluster-slave --cluster-master-id "$(id 3)"

expect "Moving slot" redis-cli --cluster reshard "$seed" --cluster-from all --cluster-to "$(id 3)" \
    --cluster-slots 90 --cluster-yes
whole 3000

# Leaves slot 3300 open, with some of its keys at the next node, for redis-cli to fix.
at 0 mset '{b}1' 1 '{b}2' 2 '{b}3' 3 >/dev/null
owner() { for node in 0 1 2; do [[ $(at "$node" cluster countkeysinslot 3300) == 0 ]] || echo "$node"; done; }
fix_after() {
    local from to
    from=$(owner) to=$(((from + 1) % 3))
    expect OK at "$to" cluster setslot 3300 importing "$(id "$from")"
    [[ $1 == importing-only ]] || expect OK at "$from" cluster setslot 3300 migrating "$(id "$to")"
    (($# == 1)) || expect OK at "$from" migrate 127.0.0.1 "${ports[to]}" "" 0 5000 keys "${@:2}"
    expect "Fixing open slot 3300" redis-cli --cluster fix "$seed" --cluster-yes
    whole 3003
    expect $'1\n2\n3' at "$(owner)" mget '{b}1' '{b}2' '{b}3'
}
fix_after both
fix_after both '{b}1'
fix_after both '{b}1' '{b}2'
fix_after both '{b}1' '{b}2' '{b}3'
fix_after importing-only '{b}1'

# The same under writes, with most keys at the source and then at the target: no increment may be lost.
counters=({b}n{1..5})
for moved in 1 5; do
    from=$(owner) to=$(((from + 1) % 3))
    at "$from" mset $(printf '%s 0 ' "${counters[@]}") >/dev/null
    expect OK at "$to" cluster setslot 3300 importing "$(id "$from")"
    expect OK at "$from" cluster setslot 3300 migrating "$(id "$to")"
    expect OK at "$from" migrate 127.0.0.1 "${ports[to]}" "" 0 5000 keys "${counters[@]:0:moved}"
    until [[ -e $folder/fixed ]]; do printf 'incr %s\n' "${counters[@]}" && sleep 0.001; done | at 0 -c >"$folder/replies" &
    eventually 1 grep -cx -m1 3 "$folder/replies"
    expect "No single clear owner" redis-cli --cluster fix "$seed" --cluster-yes
    touch "$folder/fixed" && wait $! && rm "$folder/fixed"
    total=$(($(at "$(owner)" mget "${counters[@]}" | paste -sd+)))
    expect "[$total]" echo "[$(grep -cx '[0-9]\+' "$folder/replies")]"
    expect 5 at "$(owner)" del "${counters[@]}"
done

expect OK at 1 cluster delslots 3300
for node in 0 2 3; do
    eventually "cluster_slots_assigned:16383" at "$node" cluster info
done
echo yes | expect "Covering slot 3300" redis-cli --cluster fix "$seed"
whole 3003

expect "${ports[4]}: PONG" redis-cli --cluster call "$seed" ping
expect "Backup created" redis-cli --cluster backup "$seed" "$folder"
saved=0
for file in "$folder"/*.rdb; do
    saved=$((saved + $(redis-check-rdb "$file" | sed -n 's/.* \([0-9]*\) keys read/\1/p')))
done
expect 3003 echo "$saved"

expect "Rebalancing across" redis-cli --cluster rebalance "$seed" --cluster-weight "$(id 3)=0"
expect "0 keys | 0 slots" redis-cli --cluster info "$seed"
for node in 4 3; do
    expect "Sending CLUSTER RESET SOFT" redis-cli --cluster del-node "$seed" "$(id "$node")"
done
eventually "cluster_known_nodes:3" at 0 cluster info
whole 3003

start_server redis-server "$folder"
for n in {1..100}; do echo "hset imported$n field $n"; done | redis-cli -p "$server_port" >/dev/null
expect "Importing 100 keys" redis-cli --cluster import "$seed" --cluster-from "127.0.0.1:$server_port"
whole 3103
expect 77 at 0 -c hget imported77 field
expect value2999 at 0 -c get key2999
