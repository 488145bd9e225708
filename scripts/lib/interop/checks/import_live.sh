# keelkv cluster import follows a Redis Cluster under writes, and has equal data at the cut-over.
# needs: cluster

read -ra ports <<<"$KEELKV_PORTS"
source "$(dirname "$0")/../support.sh"
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

old=()
for _ in 1 2 3; do
    start_server redis-server "$folder" --cluster-enabled yes --cluster-port "$(free_port)" --repl-diskless-sync-delay 0
    old+=("$server_port")
done
expect "All 16384 slots covered" redis-cli --cluster create "${old[@]/#/127.0.0.1:}" --cluster-yes
for port in "${old[@]}"; do
    eventually cluster_state:ok redis-cli -p "$port" cluster info
done

load() { redis-benchmark --cluster -p "${old[0]}" -r 200 -c 6 -n "$1" "${@:2}" >/dev/null; }
load 600 -t set,incr,lpush,sadd,hset,zadd
"$KEELKV_BIN" cluster import "127.0.0.1:${ports[0]}" --from "127.0.0.1:${old[0]}" >"$folder/printed" 2>&1 &
import=$!
until grep -q "To cut over" "$folder/printed"; do
    kill -0 "$import" || { cat "$folder/printed" && exit 1; }
    load 100 -t set,incr,lpush,spop
done
load 600 -t set,incr,rpop,sadd,hset,zpopmin
load 500 set 'timed:{tag}:__rand_int__' value ex 1000
kill -USR1 "$import"
wait "$import" || { cat "$folder/printed" && exit 1; }

# Prints a line for each key of the primaries among these ports: its name, deadline and a hash of its value.
describe() {
    local script='
        local lines = {}
        local readers = {string = {"GET"}, list = {"LRANGE", 0, -1}, set = {"SMEMBERS"}, hash = {"HGETALL"}, zset = {"ZRANGE", 0, -1, "WITHSCORES"}}
        for _, key in ipairs(redis.call("KEYS", "*")) do
            local kind = redis.call("TYPE", key).ok
            local value = redis.call(readers[kind][1], key, unpack(readers[kind], 2))
            if kind == "set" or kind == "hash" then table.sort(value) end
            if kind ~= "string" then value = table.concat(value, " ") end
            table.insert(lines, key .. " " .. redis.call("PEXPIRETIME", key) .. " " .. redis.sha1hex(value))
        end
        return lines'
    for port in "$@"; do
        [[ $(redis-cli -p "$port" role) != master* ]] ||
            redis-cli -p "$port" eval "#!lua flags=no-writes,allow-cross-slot-keys
$script" 0
    done | sort
}
describe "${old[@]}" >"$folder/old"
describe "${ports[@]}" >"$folder/new"
(($(wc -l <"$folder/old") > 1000))
diff "$folder/old" "$folder/new"
echo "$(wc -l <"$folder/new") keys are equal"
