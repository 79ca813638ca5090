"""Small modules, priced on a GPU of round figures."""

from pathlib import Path

from autoreorder.durations.pricer import price
from autoreorder.hlo import opcodes
from autoreorder.hlo.text_reader import parse_module
from cost_models import load_cluster

DUMPS = Path(__file__).parents[1] / "hlo" / "dumps"
# A megabyte takes a microsecond, and launching or computing outside the tensor cores takes nothing.
GPU = load_cluster().with_values({"hbm_gb_per_s": 1000, "hbm_efficiency": 1, "kernel_launch_us": 0, "fp32_tflops": 1e6})


def module_of(body, callees="", header=""):
    return parse_module(f"HloModule m{header}\n{callees}\nENTRY main {{\n{body}\n}}\n", "m.hlo")


def priced(module, cluster=GPU, profile=None, **options):
    """The table, and the microseconds of everything that takes time."""
    pricer = price(module, cluster, profile, **options)
    durations = {
        each.name: pricer.duration_ns(computation, each) / 1000
        for computation in opcodes.sequences(module)
        for each in computation.instructions
        if not opcodes.sequences_run_by(module, each)
    }
    return pricer, {name: us for name, us in durations.items() if us}
