"""Which GPUs vLLM uses, from its configuration. Visible does not mean used."""

import os
from typing import Any

from inferpulse.devices.nvidia.selection import DeviceSelection, parse_visible


def assigned_devices(config: Any, *, on_cpu: bool) -> DeviceSelection:
    """Never asks CUDA, which would take memory on a card from the API server."""
    if on_cpu:
        return DeviceSelection(())
    parallel = config.parallel_config
    # vLLM takes an empty variable as unset.
    visible = parse_visible(os.environ.get("CUDA_VISIBLE_DEVICES")) or None
    if physical := getattr(parallel, "assigned_physical_gpu_ids", None):
        visible = tuple(map(str, physical))
    replicas = parallel.data_parallel_size
    placed_by_others = (
        parallel.distributed_executor_backend in ("ray", "external_launcher")
        or getattr(parallel, "data_parallel_backend", "mp") == "ray"
        or (replicas > 1 and parallel.data_parallel_size_local != replicas)
    )
    if placed_by_others:
        return DeviceSelection(
            visible, certain=visible is not None and len(visible) <= parallel.world_size
        )
    count = getattr(parallel, "local_world_size", parallel.world_size) * replicas
    return DeviceSelection((visible or tuple(map(str, range(count))))[:count])
