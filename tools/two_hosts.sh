#!/usr/bin/env bash
# Runs examples/sharded.py across two network namespaces with the launcher's multi-node flags.
# Needs root, iproute2, and the model in the hub's cache.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
hosts=("paddlegen-$$-1" "paddlegen-$$-2")
logs=$(mktemp -d)
trap 'for host in "${hosts[@]}"; do ip netns delete "$host"; done; rm -r "$logs"' EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip -n "${hosts[0]}" link add wire type veth peer name wire netns "${hosts[1]}"

launchers=()
for rank in 0 1; do
    host=${hosts[rank]} address=10.77.0.$((rank + 1))
    ip -n "$host" address add "$address/24" dev wire
    ip -n "$host" link set wire up
    ip -n "$host" link set lo up
    ip netns exec "$host" env -u http_proxy -u HTTP_PROXY GLOO_SOCKET_IFNAME=wire HF_HUB_OFFLINE=1 PYTHONPATH=. timeout 300 \
        "$python" -m paddle.distributed.launch --nnodes 2 --master 10.77.0.1:8090 --host "$address" --rank "$rank" \
        --nproc_per_node 1 --log_dir "$logs/$rank" examples/sharded.py >"$logs/$rank.txt" 2>&1 &
    launchers+=($!)
done
for launcher in "${launchers[@]}"; do
    wait "$launcher" || { tail -n 30 "$logs"/*.txt; exit 1; }
done
grep -h '^rank' "$logs"/*/workerlog.0
