"""The environment variables that steer numerics. Only these are stored, since any other may hold a secret."""

from __future__ import annotations

import os

_NAMES = (
    # torch, and its libraries on a CPU and on CUDA.
    "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS",
    "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCHDYNAMO_DISABLE",
    "CUDA_LAUNCH_BLOCKING", "NCCL_ALGO", "NCCL_PROTO",
    # Ascend.
    "HCCL_DETERMINISTIC", "HCCL_ALGO", "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE", "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_RT_VISIBLE_DEVICES",
    # vLLM.
    "VLLM_BATCH_INVARIANT", "VLLM_FLOAT32_MATMUL_PRECISION", "VLLM_MLA_DISABLE", "VLLM_MARLIN_INPUT_DTYPE",
    "VLLM_MARLIN_USE_ATOMIC_ADD", "VLLM_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0", "VLLM_MOE_USE_DEEP_GEMM",
    "VLLM_USE_FLASHINFER_MOE_FP8", "VLLM_USE_FLASHINFER_MOE_FP4", "VLLM_USE_FLASHINFER_SAMPLER",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK", "VLLM_USE_TRITON_AWQ",
)  # fmt: skip


def as_setting() -> str:
    """`NAME=value` for each that is set, with a semicolon and a space between them; or `none`."""
    values = {name: " ".join(os.environ[name].split()).replace("; ", ";") for name in _NAMES if name in os.environ}
    return "; ".join(f"{name}={value}" for name, value in values.items()).encode(errors="replace").decode() or "none"
