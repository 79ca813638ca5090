"""What is known of a custom call by its target: that it only computes its results, or that it waits for other GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from autoreorder.hlo.module import Instruction

OPCODES = frozenset({"custom-call", "custom-call-start"})

_PURE = re.compile(
    r"__(?:cub|cudnn|cusolver|nop|onednn|triton|gpu\$xla\.gpu\.(?:triton|ptx))|xla\.(?:gpu\.ext\.|sdy\.)"  # XLA's own
    r"|(?:Allocate|Create)Buffer$|(?:Approx)?TopK$|MoveTo(?:Host|Device)$|Pin$|Unpin$|Sharding$|HostExecute$"
    r"|(?:cu|hip)(?:blas|dnn|solver|sparse)?_|(?:lapack|blas|ducc|dynamic_ducc)_"  # jaxlib's
    r"|triton_kernel_call|mosaic_gpu|flash_mha_"  # Pallas, jax-triton and FlashAttention
    r"|te_(?:act_lu|dact_|dbias_|dequantize|fused_|gemm|grouped_(?:gemm_(?:v2_)?ffi|quantize)|\w*norm_|rht_|scaled_|topk)"
)
# What JAX writes into the config of a Mosaic kernel that spans devices. With NVSHMEM only the kernel's code tells.
_MOSAIC_PEERS = re.compile(
    r"uses_xla_collective_metadata\s*=\s*[tT]rue|xla_replica_ids|(?:symmetric_memory|multimem)_parameters|nvshmem"
)
# Transformer Engine's GEMM may gather or scatter as it goes, through buffers that all such calls share.
_COLLECTIVE_GEMM = re.compile(r"\bcollective_op\W*+(?!0\b)\w")
# Its grouped GEMM may read the sizes that an earlier call has left in a static buffer on the host.
_SIZES_ON_HOST = re.compile(r"\buse_async_d2h_group_sizes\W*+(?:[tT]rue|1)")


def is_allocation(instruction: Instruction) -> bool:
    """Whether it only reserves a buffer, which holds nothing yet."""
    return instruction.opcode == "custom-call" and instruction.attribute("custom_call_target") == "AllocateBuffer"


def meets_peers(call: Instruction) -> bool:
    text = call.attribute_text
    if '"mosaic_gpu' in text and call.attribute("custom_call_target") in ("mosaic_gpu", "mosaic_gpu_v2"):
        return _MOSAIC_PEERS.search(text) is not None
    target = call.attribute("custom_call_target") if '"te_' in text else ""
    return target.startswith("te_ep_") or (target.startswith("te_gemm") and _COLLECTIVE_GEMM.search(text) is not None)


def is_pure(call: Instruction, declared: Iterable[str] = ()) -> bool:
    """Whether it is known to keep no state outside its operands and results. `declared` has the user's patterns."""
    target = call.attribute("custom_call_target")
    if target.startswith("te_") and (meets_peers(call) or _SIZES_ON_HOST.search(call.attribute_text)):
        return False
    return _PURE.match(target) is not None or any(fnmatchcase(target, pattern) for pattern in declared)
