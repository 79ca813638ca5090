"""A job on two GPUs whose every time is round, and its traces in each form. Times are in microseconds.

    rank 1   uneven 1100 | alone 100 | b1 150 | b2 150 | b3 150 |  waits 100  | last 100
                                     | all-gather 550                         |
    rank 0   uneven 100, the same kernels, and an all-gather of 1550 that waits for rank 1

So a kernel takes 1.5 times as long beside the all-gather, and a step takes 1850.
"""

import io
import zipfile

import pyarrow
from pyarrow import parquet

from cost_models import format_cluster
from tests.durations.samples import GPU
from tests.durations.traces import plane, xspace

ARRAY = "f32[12500000]{0}"  # a kernel reads and writes 100 MB, which takes 100 us
MODULE = f"""HloModule step, is_scheduled=true, num_partitions=2
gather {{
  q = {ARRAY} parameter(0)
  ROOT inner = f32[25000000]{{0}} all-gather(q), channel_id=1, replica_groups={{{{0,1}}}}, use_global_device_ids=true
}}
ENTRY main {{
  p = {ARRAY} parameter(0)
  uneven = {ARRAY} abs(p)
  alone = {ARRAY} negate(uneven)
  start = (({ARRAY}), f32[25000000]{{0}}) async-start(p), calls=gather
  b1 = {ARRAY} negate(alone)
  b2 = {ARRAY} negate(b1)
  b3 = {ARRAY} negate(b2)
  done = f32[25000000]{{0}} async-done(start)
  last = {ARRAY} sine(b3)
  ROOT results = ({ARRAY}, f32[25000000]{{0}}) tuple(last, done)
}}
"""
START = MODULE.splitlines(keepends=True)[9]
SERIAL = MODULE.replace(START, "").replace("  done =", START + "  done =")  # with nothing beside the all-gather
CLUSTER = format_cluster(
    GPU.with_values(
        {"kernel_gap_us": 0, "rank_wait_us": 0, "nvlink_overlap_kernel": 1.5, "nvlink_overlap_collective": 1}
    )
)
PERIOD = 100_000


def step(rank, lag=1000, is_serial=False):
    """Its events, as (instruction, start, duration)."""
    ready, beside = 100 + lag * rank, 100 if is_serial else 150
    kernels = [("uneven", 0, ready), ("alone", ready, 100)]
    kernels += [(f"b{i + 1}", ready + 100 + beside * i, beside) for i in range(3)]
    delay = 400 if is_serial else 100
    start, end = ready + delay, 100 + lag + delay + 550
    return [*kernels, ("inner", start, end - start), ("last", end, 100)]


def steps(rank, lags=(30_000, 1000, 1000, 1000), **shape):
    """The first is warm-up."""
    return [[(name, at * PERIOD + t, us) for name, t, us in step(rank, lag, **shape)] for at, lag in enumerate(lags)]


def xplane(*ranks):
    """Each rank is a list of steps."""
    planes = []
    for number, own in enumerate(ranks):
        events = [("step", name, name, None, us, t) for each in own for name, t, us in each]
        planes.append(plane(f"/device:GPU:{number}", events))
    return xspace(*planes)


def table(*ranks, is_new=False, clock_us=0):
    """Ranges as Nsight Systems lists them. A range around `b1` stands for a loop, or a fusion around a call."""
    rows = []

    def add(text, thread, t, us, parent):
        start = round((t + clock_us) * 1000)
        rows.append(
            (text if is_new else f"TSL:{text}", start, us * 1000 + start * is_new, 7, thread, len(rows), parent)
        )
        return len(rows) - 1

    for thread, own in enumerate(ranks):
        for events in own:
            begin, end = events[0][1], max(t + us for _, t, us in events)
            module = add("XlaModule:#prefix=jit(f),hlo_module=step,program_id=3#", thread, begin, end - begin, None)
            for name, t, us in events:
                parent = add("Thunk:#hlo_op=outer#", thread, t, us, module) if name == "b1" else module
                add(f"Thunk:#name=a,b,hlo_op={name}#", thread, t, us, parent)
    old, new = (
        "Name,Projected Start,Projected Duration,PID,TID,RangeId,ParentId",
        "Text,Start,End,PID,TID,Range ID,Parent ID",
    )
    columns = dict(zip((new if is_new else old).split(","), zip(*rows, strict=True), strict=True))
    parquet.write_table(pyarrow.table(columns), written := io.BytesIO())
    return written.getvalue()


def archive(path, tables, module=MODULE, gpu="NVIDIA H100 80GB HBM3"):
    """`tables` has them by what follows `trace.parquet` in their names."""
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(
            "dump/module_0001.init.sm_9.0_gpu_after_optimizations.txt", module.replace("step", "a_larger_one")
        )
        file.writestr("dump/module_0003.step.sm_9.0_gpu_after_optimizations.txt", module)
        file.writestr("dump/module_0003.step.gpu_target_config.pbtxt", f'device_description_str: "{gpu}"')
        for suffix, data in tables.items():
            file.writestr(f"nvtx_gpu_proj_trace/trace.parquet{suffix}", data)
    return path
