"""The memory that training needs, and the largest network and batch that fit."""

import torch

from hwgen.errors import HwgenError
from hwgen.network.graph import Network
from hwgen.training.options import FitOptions
from hwgen.training.recipes import Recipe

# A weight has a gradient, Adam's moments, its bounds, a fault map and a copy in the checkpoint.
BYTES_PER_WEIGHT = 64
# The backward pass keeps about one float32 for each value that a batch computes.
_BYTES_PER_VALUE = 4
_MAX_DEFAULT_BATCH_BYTES = 1 << 31
# Smaller jobs skip the query, because importing Dask takes longer than they do.
_MIN_CHECKED_BYTES = 1 << 29


def measure_available_memory(device: torch.device) -> int:
    """The bytes that this process may still allocate, within its container's limit and `ulimit`."""
    import psutil
    from distributed.system import memory_limit

    process = psutil.Process()
    usage, address_limit = process.memory_info(), process.rlimit(psutil.RLIMIT_AS)[0]
    available = min(psutil.virtual_memory().available, memory_limit() - usage.rss)
    if address_limit != psutil.RLIM_INFINITY:
        available = min(available, address_limit - usage.vms)
    return min(available, torch.cuda.mem_get_info()[0]) if device.type == "cuda" else available


def check_weights_fit(
    total_count: int, output_count: int, fan_in: int, device: torch.device
) -> None:
    """Refuse a layer of `output_count` rows that brings a network to `total_count` weights."""
    required = total_count * BYTES_PER_WEIGHT
    if required < _MIN_CHECKED_BYTES or required <= (available := measure_available_memory(device)):
        return
    max_count = available // BYTES_PER_WEIGHT
    max_outputs = output_count + (max_count - total_count) // fan_in
    remedy = f"give this layer at most {max_outputs:,} outputs, or " if max_outputs > 0 else ""
    raise HwgenError(
        f"training {total_count:,} weights needs {required / 1e9:.1f} GB, and the "
        f"{available / 1e9:.1f} GB available fit {max_count:,}; {remedy}reduce this layer's "
        f"{fan_in:,} inputs with smaller samples or pooling"
    )


def select_batch_size(
    network: Network, sample_count: int, options: FitOptions, recipe: Recipe, device: torch.device
) -> int:
    """The option if it fits in memory, or else the recipe's default, reduced until it fits."""
    sample_bytes = network.values_per_sample * _BYTES_PER_VALUE
    is_dense = all(node.is_dense for node in network.synapses)
    default = recipe.batch_size or min(max(sample_count // 100, 32), 200 if is_dense else 50)
    default = max(min(default, _MAX_DEFAULT_BATCH_BYTES // sample_bytes), 2)
    batch_size = min(options.batch_size or default, sample_count)
    weight_bytes = BYTES_PER_WEIGHT * sum(node.weights.size for node in network.synapses)
    if (required := weight_bytes + batch_size * sample_bytes) < _MIN_CHECKED_BYTES:
        return batch_size
    available = measure_available_memory(device)
    max_batch_size = (available - weight_bytes) // sample_bytes
    if max_batch_size >= (batch_size if options.batch_size else 2):
        return min(batch_size, max_batch_size)
    remedy = f"batch_size={max_batch_size} would fit"
    if max_batch_size < 2:
        max_steps = network.steps * (available - weight_bytes) // (2 * sample_bytes)
        remedy = (
            f"batch_size=2 with steps={max_steps} would fit"
            if max_steps > 0
            else ("use a smaller network or smaller samples")
        )
    raise HwgenError(
        f"training with batch_size={batch_size} needs {required / 1e9:.1f} GB, and "
        f"{available / 1e9:.1f} GB are available; {remedy}"
    )
