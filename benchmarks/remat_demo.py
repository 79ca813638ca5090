"""Compiles the benchmarks' Llama 8B, written with a full checkpoint, for 32 H100s that need not exist.

    autoreorder run --remat auto --cluster dgx-h100 -- python -m benchmarks.remat_demo

Nothing here knows of the option. Needs the `compiler` and `flax` extras, and no GPU.
"""

from autoreorder.jax import mock_devices
from benchmarks.flax_llama import build

if __name__ == "__main__":
    step, _ = build(mock_devices("dgx-h100", nodes=4), remat="full", batch=8)
    step.compile({"xla_gpu_autotune_level": 0})  # autotuning needs a GPU
