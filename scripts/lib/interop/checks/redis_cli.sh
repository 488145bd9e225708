# redis-cli creates, checks and uses a cluster, and redis-benchmark loads it.
# needs: nodes
read -ra ports <<<"$KEELKV_PORTS"
seed=127.0.0.1:${ports[0]}

source "$(dirname "$0")/../support.sh"

expect "All 16384 slots covered" redis-cli --cluster create "${ports[@]/#/127.0.0.1:}" --cluster-replicas 1 --cluster-yes
for port in "${ports[@]}"; do
    expect "All nodes agree about slots configuration" redis-cli --cluster check "127.0.0.1:$port"
    eventually "cluster_state:ok" redis-cli -p "$port" cluster info
done
for slots in 5461 5462; do
    eventually "$slots slots | 1 slaves" redis-cli --cluster info "$seed"
done

expect "MOVED 15495 127.0.0.1:${ports[2]}" redis-cli -p "${ports[0]}" get a
expect "CROSSSLOT" redis-cli -c -p "${ports[0]}" mget a b
for key in a b c; do
    expect "OK" redis-cli -c -p "${ports[0]}" set "$key" "value of $key"
    for port in "${ports[@]}"; do
        expect "value of $key" redis-cli -c -3 -p "$port" get "$key"
    done
done
expect "3 keys in 3 masters" redis-cli --cluster check "$seed"

# redis-benchmark exits with an error at the first error reply.
expect '"GET","' redis-benchmark --cluster -p "${ports[0]}" -t set,get -n 20000 -r 10000 -P 8 --csv
expect '"XADD","' redis-benchmark --cluster -p "${ports[0]}" -n 300 -c 6 --csv
