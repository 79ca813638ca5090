import pytest

from cost_models import CostModelError, attention_us, gemm_us, host_copy_us, kernel_us, load_cluster

# 1 TB/s, 1,000 TFLOP/s and 128 multiprocessors, with no losses.
GPU = load_cluster().with_values({
    "hbm_gb_per_s": 1000, "hbm_efficiency": 1, "bf16_tflops": 1000, "fp32_tflops": 10, "gemm_efficiency": 1,
    "attention_efficiency": 1, "multiprocessors": 128, "kernel_launch_us": 0, "host_gb_per_s": 50, "host_efficiency": 1,
})  # fmt: skip


def test_a_kernel_is_bound_by_memory_or_by_arithmetic():
    assert kernel_us(GPU, 1e9) == 1000
    assert kernel_us(GPU, 0, flops=1e10) == pytest.approx(1000)
    assert kernel_us(GPU, 1e9, flops=1e10) == pytest.approx(1000 * 2**0.25)


def test_a_large_gemm_runs_at_the_rate_of_its_type():
    flops = 2 * 16384 * 16384 * (16384 + 128)
    for dtype, tflops in {"bf16": 1000, "f8e4m3fn": 1979 * 0.95, "tf32": 495, "f32": 10, "c64": 10 / 4}.items():
        assert gemm_us(GPU, 16384, 16384, 16384, dtype=dtype, size_bytes=0) == pytest.approx(flops / tflops / 1e6)


def test_a_partly_filled_wave_takes_as_long_as_a_full_one():
    full, partial = (gemm_us(GPU, 64, 128, 4096, batch=tiles, size_bytes=0) for tiles in (256, 200))
    assert partial == pytest.approx(full)


def test_a_thin_gemm_is_bound_by_reading_its_weights():
    assert gemm_us(GPU, 1, 16384, 16384) == pytest.approx(16384**2 * 2 / 1e6 / 0.92, rel=0.001)


def test_attention_skips_what_is_masked():
    shape = (1, 8, 1 << 20, 1 << 20, 128)
    full = attention_us(GPU, *shape)
    assert full == pytest.approx(4 * 8 * 2**40 * 128 / 1e9, rel=0.002)
    assert attention_us(GPU, *shape, causal=True) == pytest.approx(full / 2, rel=0.002)
    assert attention_us(GPU, *shape, window=1 << 17) == pytest.approx(full / 8, rel=0.01)
    assert attention_us(GPU, *shape, backward=True) == pytest.approx(full * 2.5 / 0.83)


def test_a_host_copy():
    assert host_copy_us(GPU, 50e6) == 5 + 1000


def test_bad_arguments():
    with pytest.raises(CostModelError, match="size_bytes"):
        kernel_us(GPU, -1)
    with pytest.raises(CostModelError, match="half is not an element type"):
        gemm_us(GPU, 1, 1, 1, dtype="half")
