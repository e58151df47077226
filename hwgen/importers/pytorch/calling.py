"""The ways in which a module takes its input and gives its result."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.neurons import reset_state
from hwgen.importers.pytorch.operations import LayoutError
from hwgen.network.ranges import TensorShape

# One call per step; one call that repeats a frame itself; or one call with all steps, as
# [step, sample, ...], [sample, step, ...] or [sample·step, ...].
Feed = Literal["each step", "once", "steps first", "samples first", "merged"]

_MAX_RESULT_DEPTH = 2


@dataclass(frozen=True)
class CallLayout:
    feed: Feed
    frame_shape: TensorShape

    def arrange_inputs(self, frames: Tensor, steps: int) -> list[Tensor]:
        """The argument of each call, from [sample, frame, value] `frames`."""
        frames = frames.reshape(*frames.shape[:2], *self.frame_shape)
        if self.feed == "once":
            return [frames[:, 0].clone()]
        frames = frames.expand(-1, steps, *self.frame_shape)
        if self.feed == "each step":
            return [
                frame.clone(memory_format=torch.contiguous_format) for frame in frames.unbind(1)
            ]
        frames = frames.transpose(0, 1) if self.feed == "steps first" else frames
        frames = frames.flatten(0, 1) if self.feed == "merged" else frames
        return [frames.clone(memory_format=torch.contiguous_format)]


def list_layouts(frame_shape: TensorShape, *, is_temporal: bool) -> list[CallLayout]:
    squeezed = tuple(itertools.dropwhile(lambda size: size == 1, frame_shape)) or (1,)
    flat = (math.prod(frame_shape),)
    shapes = dict.fromkeys(
        [
            flat if len(squeezed) == 1 else frame_shape,
            flat,
            squeezed,
            frame_shape,
            (1, *frame_shape),
        ]
    )
    feeds: list[Feed] = ["once", "each step", "steps first", "samples first", "merged"]
    return [CallLayout(feed, shape) for shape in shapes for feed in feeds[is_temporal:]]


def call_module(
    module: torch.nn.Module, inputs: list[Tensor], read_results: Callable[[dict[str, Any]], Tensor]
) -> list[Tensor]:
    """Call a freshly reset module on each of `inputs`, and select a tensor from each result."""
    reset_state(module)
    # Norse's cells return their state, and expect it back on the next step.
    takes_state = "state" in inspect.signature(module.forward).parameters
    tensors, state = [], None
    for tensor in inputs:
        try:
            result = module(*[tensor, state][: 1 + (state is not None)])
        except Exception as error:  # the user's code, which may raise anything
            raise LayoutError(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        if takes_state and isinstance(result, tuple) and len(result) == 2:
            state = result[1]
        if result is None:  # the result is in an attribute
            result = {key: value for key, value in vars(module).items() if key[0] != "_"}
        tensors.append(read_results(dict(_list_results(result, "", 0))).clone())
    return tensors


def stack_result(result: Tensor | list[Tensor]) -> Tensor:
    try:
        return torch.stack(result) if isinstance(result, list) else result
    except RuntimeError as error:
        raise HwgenError(
            f"the module returns a list that is not one tensor per step: {error}"
        ) from None


@contextmanager
def enter_inference_mode(root: torch.nn.Module) -> Iterator[None]:
    """Evaluate without gradients or quantisation observers, and leave the module as it was."""
    modules = [module for _, module in root.named_modules()]
    training_flags = [module.training for module in modules]
    observer_flags = [
        (module.observer_enabled, module.observer_enabled.clone())
        for module in modules
        if isinstance(getattr(module, "observer_enabled", None), Tensor)
    ]
    root.eval()
    with torch.no_grad(), torch.random.fork_rng([]):
        try:
            for flag, _ in observer_flags:
                flag.zero_()
            yield
        finally:
            reset_state(root)
            for module, is_training in zip(modules, training_flags, strict=True):
                module.training = is_training
            for flag, value in observer_flags:
                flag.copy_(value)


@contextmanager
def set_batch_size(root: torch.nn.Module, batch_size: int) -> Iterator[None]:
    """Sinabs's layers that merge samples and steps must be told the batch size."""
    previous_sizes = {
        module: module.batch_size
        for _, module in root.named_modules()
        if type(module).__module__.startswith("sinabs.") and getattr(module, "batch_size", -1) != -1
    }
    try:
        for module in previous_sizes:
            module.batch_size = batch_size
        yield
    finally:
        for module, previous_size in previous_sizes.items():
            module.batch_size = previous_size


class PoissonReplay(TorchFunctionMode):
    """Makes a module's own Poisson encoder draw the host's [sample, step, value] `spikes`."""

    def __init__(self, spikes: np.ndarray) -> None:
        super().__init__()
        self._spikes, self._step = torch.as_tensor(spikes), 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ not in ("bernoulli", "rand", "rand_like"):
            return result
        if result.numel() == self._spikes.numel():
            is_steps_first = len(result) == self._spikes.shape[1]
            spikes = self._spikes.transpose(0, 1) if is_steps_first else self._spikes
        elif result.numel() == self._spikes[:, 0].numel():
            spikes = self._spikes[:, self._step % self._spikes.shape[1]]
            self._step += 1
        else:
            return result
        spikes = spikes.reshape(result.shape).to(result)
        # A uniform number below 0 is under any probability, and one above 1 is over any.
        return spikes if func.__name__ == "bernoulli" else torch.where(spikes > 0, -1e30, 1e30)


def _list_results(value: object, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each tensor, or list of tensors by step, with its path of indices and keys."""
    is_step_list = isinstance(value, list) and value and all(map(torch.is_tensor, value))
    if isinstance(value, Tensor) or is_step_list:
        yield name, value
    elif isinstance(value, tuple | Mapping) and depth < _MAX_RESULT_DEPTH:
        if hasattr(value, "__torch_function__"):  # Brevitas's QuantTensor
            yield name, value[0]
            return
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _list_results(item, f"{name}.{key}" if name else str(key), depth + 1)
