"""How CUDA and its libraries word their errors. ROCm's HIP copies CUDA's words."""

OUT_OF_MEMORY = (
    r"(CUDA|HIP) out of memory",
    r"(CUDA|HIP) error: out of memory|cudaErrorMemoryAllocation",
    r"CUDA_ERROR_OUT_OF_MEMORY|CU(BLAS|DNN)_STATUS_ALLOC_FAILED",
    r"Cuda failure (\d+ )?'out of memory'|Failed to CUDA (host )?c?alloc",
)
# What stands before the size that was asked for.
REQUESTED_SIZE = r"CUDA calloc(?: async)?"
DEVICE_ERROR = r"(CUDA|HIP|NCCL) error|CUBLAS_STATUS_|CUDA_ERROR_"
