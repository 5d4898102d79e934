"""How CUDA and its libraries word their errors. ROCm's HIP copies CUDA's words."""

import re

OUT_OF_MEMORY = (
    # torch's allocators, and its check of a call. vLLM's sleep allocator writes `Error`.
    r"(CUDA|HIP) out of memory|^Allocation on device .{0,40}\(out of memory\)",
    r"(CUDA|HIP) (driver |runtime )?[Ee]rror: out of memory",
    r"Triton Error \[(CUDA|HIP)\]: .{0,30}out of memory",
    # CuPy, Numba, XLA and NVIDIA's own bindings give the code's name.
    r"cudaErrorMemoryAllocation|hipErrorOutOfMemory|CUDA_ERROR_OUT_OF_MEMORY",
    r"CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED",
    r"CURAND_STATUS_ALLOCATION_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    # NCCL, and ONNX Runtime.
    r"(Cuda|CUDA) failure (\d+:? )?'?out of memory|Failed to CUDA (host )?[cm]?alloc",
    # jaxlib's own kernels.
    r"operation (gpu|cuda)[^\n]{0,200} failed: out of memory",
)
HOST_OUT_OF_MEMORY = r"CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"
# Classes that may carry those texts and are no `RuntimeError`: Numba's, and NVIDIA's bindings'.
ERROR_CLASSES = ("CudaAPIError", "CUDAError")
# What stands before the size that was asked for.
REQUESTED_SIZE = r"CUDA (?:host )?[cm]?alloc(?: async)?"
DEVICE_ERROR = r"(CUDA|HIP|NCCL) error|CUBLAS_STATUS_|CUDA_ERROR_|^cudaError|^Triton Error"

# The errors after which CUDA's headers say that the process must be relaunched, and the two
# uncorrectable ones. By code: the driver's name, the runtime's name, and the description.
_FATAL = {
    214: ("ECC_UNCORRECTABLE", "ECCUncorrectable", "uncorrectable ECC error"),
    220: ("NVLINK_UNCORRECTABLE", "NvlinkUncorrectable", "uncorrectable NVLink error"),
    226: ("CONTAINED", "Contained", "Invalid access of peer GPU memory"),
    700: ("ILLEGAL_ADDRESS", "IllegalAddress", "an illegal memory access"),
    702: ("LAUNCH_TIMEOUT", "LaunchTimeout", "the launch timed out"),
    710: ("ASSERT", "Assert", "device-side assert triggered"),
    714: ("HARDWARE_STACK_ERROR", "HardwareStackError", "hardware stack error"),
    715: ("ILLEGAL_INSTRUCTION", "IllegalInstruction", "an illegal instruction"),
    716: ("MISALIGNED_ADDRESS", "MisalignedAddress", "misaligned address"),
    717: ("INVALID_ADDRESS_SPACE", "InvalidAddressSpace", "operation not supported on global/"),
    718: ("INVALID_PC", "InvalidPc", "invalid program counter"),
    719: ("LAUNCH_FAILED", "LaunchFailure", "unspecified launch failure"),
    721: ("TENSOR_MEMORY_LEAK", "TensorMemoryLeak", "tensor memory not completely freed"),
    810: ("MPS_CLIENT_TERMINATED", "MpsClientTerminated", "the MPS client has been terminated"),
    911: ("EXTERNAL_DEVICE", "ExternalDevice", "an async error has occured in external entity"),
}
FATAL_CODES = frozenset(_FATAL)
_DRIVER_NAME, _RUNTIME_NAME, _WORDS = (
    f"(?:{'|'.join(column)})" for column in zip(*_FATAL.values(), strict=True)
)
# From the start of a message only: further on, a message may quote anything.
FATAL_ERROR = re.compile(
    # torch, vLLM's kernels and Triton.
    rf"(?:(?:CUDA|HIP) (?:driver )?[Ee]rror|Triton Error \[(?:CUDA|HIP)\]): {_WORDS}"
    # CuPy.
    rf"|cudaError{_RUNTIME_NAME}\b|CUDA_ERROR_{_DRIVER_NAME}\b"
    # XLA says first what it was doing. What it quotes, and a callback's error, may be anything.
    rf"|(?:INTERNAL|UNKNOWN): (?![^\n]*[Cc]allback)(?:[^\n'\"]|'[^\n']*')*?"
    rf"(?:\bCUDA_ERROR_{_DRIVER_NAME}\b|\bcudaError{_RUNTIME_NAME}\b|: {_WORDS})"
)
# The classes that only these libraries make, and the packages that raise a plain `RuntimeError`.
LIBRARY_CLASSES = frozenset(
    (
        "AcceleratorError",
        "CUDARuntimeError",
        "CUDADriverError",
        "JaxRuntimeError",
        "XlaRuntimeError",
    )
)
LIBRARY_PACKAGES = frozenset(("torch", "triton", "vllm", "flashinfer"))
