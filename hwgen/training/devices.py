"""Selecting the training device, seeding it, and replaying a step as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hwgen.errors import HwgenError

_WARM_UP_STEPS = 3


def select_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise HwgenError("device='cuda': torch finds no GPU; install a CUDA build of torch")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


@contextmanager
def seed_rng(seed: int) -> Iterator[None]:
    """Seeded, deterministic arithmetic. The caller's torch settings are restored afterwards."""
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with torch.random.fork_rng(range(torch.cuda.device_count())), exact, torch.enable_grad():
        torch.manual_seed(seed)
        # Adam's moments for a silent input decay into denormals, which are slow on a CPU.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


class CapturedStep:
    """Calls `run_step` a few times, and from then on replays it as one CUDA graph.

    A step launches hundreds of small kernels, which take longer to launch than to run. Every call
    must pass tensors of the same shapes, and `run_step` must not read a tensor on the host.
    """

    def __init__(self, run_step: Callable[..., None], optimizer: torch.optim.Optimizer) -> None:
        self._run_step, self._optimizer = run_step, optimizer
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._static_inputs: list[Tensor] = []
        self._call_count = 0

    def __call__(self, *inputs: Tensor) -> None:
        self._call_count += 1
        if self._call_count <= _WARM_UP_STEPS:
            # Lazy allocations, such as Adam's moments, must happen before the capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._run_step(*inputs)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if not self._static_inputs:
            self._capture_graph([tensor.clone() for tensor in inputs])
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()

    def _capture_graph(self, inputs: list[Tensor]) -> None:
        self._static_inputs = inputs
        self._optimizer.zero_grad()
        # Adam refuses a capture without this flag, and warns of each ordinary step with it.
        self._set_capturable(True)
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._run_step(*inputs)
        self._set_capturable(False)

    def _set_capturable(self, is_capturable: bool) -> None:
        for group in self._optimizer.param_groups:
            group["capturable"] = is_capturable
