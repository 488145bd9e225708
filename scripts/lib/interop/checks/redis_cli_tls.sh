# With TLS and a password on every link, redis-cli forms a cluster, moves slots both ways, and sees it fail over.
# needs: nothing

source "$(dirname "$0")/../support.sh"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1)
openssl req -x509 "${new_key[@]}" -subj /CN=authority -keyout ca.key -out ca.crt 2>/dev/null
openssl req -x509 "${new_key[@]}" -subj /CN=node -addext basicConstraints=CA:FALSE -CA ca.crt -CAkey ca.key \
    -keyout node.key -out node.crt 2>/dev/null

export REDISCLI_AUTH=secret
cli() { redis-cli --tls --cacert ca.crt --cert node.crt --key node.key "$@"; }
at() { cli -p "${ports[$1]}" "${@:2}"; }
ports=() pids=()
for node in {0..5}; do
    ports+=("$(free_port)")
    "$KEELKV_BIN" --bind 127.0.0.1 --port 0 --tls-port "${ports[node]}" --cluster-port "$(free_port)" \
        --dir "$(mktemp -d "$folder/node.XXXX")" --cluster-enabled yes --tls-cluster yes --tls-replication yes \
        --tls-ca-cert-file "$folder/ca.crt" --tls-cert-file "$folder/node.crt" --tls-key-file "$folder/node.key" \
        --requirepass secret --masterauth secret >/dev/null &
    pids+=($!)
    disown
    eventually PONG at "$node" ping
done
seed=127.0.0.1:${ports[1]}

expect "All 16384 slots covered" cli --cluster create "${ports[@]/#/127.0.0.1:}" --cluster-replicas 1 --cluster-yes
for n in {1..1000}; do echo "set key$n value$n"; done | at 0 -c >/dev/null

expect "Moving slot 99" cli --cluster reshard "$seed" --cluster-from "$(at 0 cluster myid)" \
    --cluster-to "$(at 1 cluster myid)" --cluster-slots 100 --cluster-yes
move=$(at 2 cluster migration import 100 1999)
eventually completed at 2 cluster migration status id "$move"
eventually "3461 slots | 1 slaves" cli --cluster info "$seed"

eventually 1 at 2 wait 1 100
kill -KILL "${pids[2]}"
count_values() { for n in {1..1000}; do echo "get key$n"; done | at 0 -c | grep -c ^value; }
eventually 1000 count_values
