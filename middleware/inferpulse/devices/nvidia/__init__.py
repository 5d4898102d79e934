"""All that is particular to NVIDIA: NVML, Xids, CUDA's device lists and its error texts."""
