"""Made-up logs and tables, in the layouts of nccl-tests."""

import json

from cost_models.collectives import bus_factor

TABLE = """\
gpu,nodes,gpus_per_node,ranks,nic,nic_gbit_per_gpu,op,bytes,time_us,group_layout
H100,1,8,8,none,0,all-gather,1048576,17.5,
H100,2,8,16,IB-NDR,400,all-reduce,1073741824,4500.25,
H100,2,8,16,IB-NDR,400,collective-permute,4194304,130,shift
"""

CLUSTER = """\
extends = "dgx-h100"
gpu = "H200"
nic_gbit_per_gpu = 200
network_reduction = true

[custom_call_us]
my_kernel = 1250.5

[[corrections]]
op = "all-reduce"
nodes = 1
ranks = 8
size_bytes = [1048576, 4194304]
factors = [2.0, 8.0]
"""

TIMES_US = {1 << 10: 40.5, 1 << 20: 90.25, 1 << 30: 12345}


def nccl_log(op="all-reduce", nodes=2, per_node=8, times_us=TIMES_US, *, banner=True, rank_list=True, old=False):
    ranks = nodes * per_node
    lines = [f"# Collective test starting: {op.replace('-', '_')}_perf"] * banner
    lines.append("# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor)")
    group = "" if old else "Group  0 "
    lines += [
        f"#  Rank {rank:2} {group}Pid {rank + 100} on host{rank // per_node} device  {rank % per_node} [0x1b] H100"
        for rank in range(ranks * rank_list)
    ]
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    reduction = "sum" if "reduce" in op else "" if old else "none"
    for size, us in times_us.items():
        rate = size / us / 1e3
        result = f"{us:7g} {rate:7.2f} {rate * bus_factor(op, ranks):7.2f}  {'2e-07' if old else 0}"
        lines.append(f"{size:12} {size // 4:12}  float {reduction:>6} {'' if old else -1:>6} {result} {result}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 54.3", ""])


def nccl_json(nodes=2, per_node=8):
    """As `-J` writes it, for one process a node."""
    devices = [{"group": 0, "hostname": f"host{node}", "device_info": "NVIDIA H100"} for node in range(nodes)]
    factor, results = bus_factor("all-reduce", nodes * per_node), []
    for size, us in TIMES_US.items():
        timed = {"time": us, "alg_bw": round(size / us / 1e3, 6), "bus_bw": round(size / us / 1e3 * factor, 6)}
        results.append({"size": size, "redop": "sum", "out_of_place": timed, "in_place": timed})
    config = {"nthreads": 1, "ngpus": per_node, "devices": devices}
    return json.dumps({"version": 1, "args": ["./build/all_reduce_perf"], "config": config, "results": results})
