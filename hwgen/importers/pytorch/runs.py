"""Tracing a module that is called in one particular way, and running it again in that way."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwgen.errors import HwgenError
from hwgen.importers.inputs import NetworkInputs
from hwgen.importers.options import ImportOptions
from hwgen.importers.pytorch.calling import (
    CallLayout,
    PoissonReplay,
    call_module,
    set_batch_size,
    stack_result,
)
from hwgen.importers.pytorch.neurons import LibraryNeuron
from hwgen.importers.pytorch.operations import (
    LayoutError,
    Operand,
    TracedOperation,
    describe_module,
)
from hwgen.importers.pytorch.provenance import OperationTable, TaggedArray
from hwgen.importers.pytorch.readout import TracedReadout, find_readout
from hwgen.importers.pytorch.signals import NEURON_OPERATORS
from hwgen.importers.pytorch.tracing import Tracer

TRACE_BATCH_SIZE = 2

_MAX_BATCH_VALUES = 1 << 22


LibraryNeurons = Mapping[torch.nn.Module, LibraryNeuron]
NeuronSteps = tuple[str, list[TracedOperation]]


class RepeatedSiteError(LayoutError):
    """One call of a threshold or a dense layer ran several times per step.

    Either a loop over layers shares it, or the module confused the axes of features and steps.
    """


@dataclass(frozen=True, eq=False)
class ModuleTrace:
    """`result_name` is the path of the output among the module's results.

    `neuron_layers` has each library neuron's label, with its operations by step. A module that
    serves several layers appears once for each.
    """

    root: torch.nn.Module
    inputs: NetworkInputs
    layout: CallLayout
    batch_size: int
    steps: int
    readout: TracedReadout
    result_name: str
    has_samples_first: bool
    assumptions: list[str]
    neuron_layers: list[NeuronSteps]

    def run_module(self, frames: np.ndarray, spikes: np.ndarray | None, size: int) -> np.ndarray:
        """The module's [sample, step or 1, value] results. Its largest tensor has `size` values."""
        batch_size = self.batch_size
        if batch_size == TRACE_BATCH_SIZE:
            batch_size = int(
                np.clip(_MAX_BATCH_VALUES // (size * self.steps), 2, max(len(frames), 2))
            )
            batch_size += batch_size == self.steps  # which would hide the axis of the steps
        row_count, batches = 1 if self.readout.join else self.steps, []
        for start in range(0, len(frames), batch_size):
            indices = np.arange(start, start + batch_size) % len(frames)
            inputs = self.layout.arrange_inputs(_to_tensor(self.root, frames[indices]), self.steps)
            replay = nullcontext() if spikes is None else PoissonReplay(spikes[indices])
            with set_batch_size(self.root, batch_size), replay:
                tensors = call_module(
                    self.root, inputs, lambda r: stack_result(r[self.result_name])
                )
            results = torch.stack(tensors).cpu().float().numpy()
            if self.has_samples_first:
                batches.append(results.reshape(batch_size, row_count, -1))
            else:
                batches.append(results.reshape(row_count, batch_size, -1).swapaxes(0, 1))
        return np.concatenate(batches)[: len(frames)]


class ModuleTracer:
    def __init__(
        self,
        root: torch.nn.Module,
        inputs: NetworkInputs,
        layout: CallLayout,
        batch_size: int,
        options: ImportOptions,
        neurons: LibraryNeurons,
    ) -> None:
        self._root, self._inputs, self._layout, self._options = root, inputs, layout, options
        self._steps = inputs.source_frames.shape[1] if inputs.is_temporal else options.steps or 2
        self._table = OperationTable(batch_size, None if layout.feed == "once" else self._steps)
        self._tracer = Tracer(root, neurons, self._table)
        self._result_name: str | None = None
        self._assumptions: list[str] = []

    def trace(self, *, allows_repeats: bool) -> ModuleTrace:
        try:
            return self._trace_calls(allows_repeats)
        except LayoutError as error:
            error.operation_count = sum(op.operator != "input" for op in self._table.operations)
            raise

    def _trace_calls(self, allows_repeats: bool) -> ModuleTrace:
        table, tracer, feed = self._table, self._tracer, self._layout.feed
        frames = self._inputs.source_frames
        frames = frames[np.arange(table.batch_size) % len(frames)]
        arguments = self._layout.arrange_inputs(_to_tensor(self._root, frames), self._steps)
        frame = TracedOperation("input", self._layout.frame_shape, site="input")
        steps = range(self._steps) if self._inputs.is_temporal else [None]
        tags = np.stack([table.append(replace(frame, step=step)) for step in steps], axis=1)
        for argument, argument_tags in zip(
            arguments, self._layout.arrange_inputs(torch.from_numpy(tags), self._steps), strict=True
        ):
            tracer.annotate(argument, argument_tags)
        with set_batch_size(self._root, table.batch_size), tracer.record():
            results = call_module(self._root, arguments, self._select_result)
            result = torch.stack(results) if feed == "each step" else results[0]
        array = tracer.get_array(result)
        self._check_steps(allows_repeats)
        if array.tags is None:
            raise LayoutError("its result does not depend on its input")
        rows, has_samples_first = self._split_result(array)
        return ModuleTrace(
            self._root,
            self._inputs,
            self._layout,
            table.batch_size,
            self._steps,
            find_readout(rows, table, self._steps),
            str(self._result_name),
            has_samples_first,
            self._assumptions,
            self._list_neuron_layers(self._steps),
        )

    def _split_result(self, array: TaggedArray) -> tuple[list[Operand], bool]:
        """The rows of sample 0, and whether the result's axis of samples precedes its steps."""
        table = self._table
        samples = table.find_row_samples("", [array], table.infer_row_ndim([array]))
        row_count, remainder = divmod(samples.size, table.batch_size)
        for arrange in (np.repeat, np.tile) if not remainder else ():
            expected = arrange(np.arange(table.batch_size), row_count).reshape(samples.shape)
            if ((samples == expected) | (samples < 0)).all():
                indices = map(tuple, np.argwhere(expected == 0))
                rows = [table.create_operand("", array.select(index)) for index in indices]
                return rows, arrange is np.repeat
        raise LayoutError(f"it returns shape {array.values.shape} for {table.batch_size} samples")

    def _check_steps(self, allows_repeats: bool) -> None:
        """Compare the steps that the module ran with the option, or take them from the module."""
        requested_steps = self._options.steps
        neuron_counts = {len(steps) for _, steps in self._list_neuron_layers(requested_steps)}
        sites = self._table.by_site.values()
        site_counts = {len(site) for site in sites if site and site[0].operator in NEURON_OPERATORS}
        if self._layout.feed == "once":
            counts = neuron_counts or site_counts
            self._steps = math.gcd(*(count for count in counts if count > 1)) or 1
            if self._steps == 1 and (requested_steps or 1 + bool(counts)) != 1:
                raise LayoutError("it runs one step per call")
            if not neuron_counts and requested_steps and self._steps % requested_steps == 0:
                self._steps = requested_steps  # one call site may serve several layers
        self._check_neuron_steps(self._steps)
        site_counts |= {len(site) for site in sites if site and site[0].operator == "linear"}
        if max(site_counts, default=0) > self._steps and not allows_repeats:
            raise RepeatedSiteError

    def _check_neuron_steps(self, expected_count: int) -> None:
        for label, steps in self._list_neuron_layers(expected_count):
            if len(steps) != expected_count:
                raise LayoutError(
                    f"{describe_module(label)} ran {len(steps)} times in {expected_count} steps; "
                    "each layer of neurons needs a module of its own that runs once per step"
                )

    def _list_neuron_layers(self, step_count: int | None) -> list[NeuronSteps]:
        """A neuron module serves several layers if several places feed it equally often.

        Otherwise those places feed different steps of one layer, as when a loop's first step skips
        its feedback.
        """
        layers: list[NeuronSteps] = []
        for label, uses in self._tracer.neuron_uses.items():
            steps = sorted(chain(*uses.values()), key=lambda operation: operation.order)
            is_shared = len(steps) != step_count and len(set(map(len, uses.values()))) == 1
            layers += [(label, use) for use in uses.values()] if is_shared else [(label, steps)]
        return layers

    def _select_result(self, results: dict[str, Any]) -> Tensor:
        if self._result_name is None:
            self._result_name = self._choose_result_name(results)
            if self._layout.feed == "each step":  # tracing the other steps would be wasted
                self._check_neuron_steps(1)
        return stack_result(results[self._result_name])

    def _choose_result_name(self, results: dict[str, Any]) -> str:
        output = self._options.output
        last_steps = {
            n: item[-1] if isinstance(item, list) else item for n, item in results.items()
        }
        names = [name for name, tensor in last_steps.items() if self._tracer.is_traced(tensor)]
        if not results:
            raise HwgenError("the module neither returns a tensor nor stores one in an attribute")
        if output is not None and "" not in results:
            indices = [name for name in results if name.isdecimal()]
            is_from_end = isinstance(output, int) and -len(indices) <= output < 0
            if (name := indices[int(output)] if is_from_end else str(output)) not in results:
                raise HwgenError(f"output={output!r} is none of the results {', '.join(results)}")
            return name
        # The states that Norse and Rockpool return are nested in their result.
        names = [name for name in names if name.isdecimal()] or names or list(results)
        operations = {name: self._tracer.get_last_operation(last_steps[name]) for name in names}
        if not names[0].isdecimal():
            # Attributes and keys have no order, so the results of the last layer come first.
            names.sort(key=lambda name: getattr(operations[name], "order", -1))
            names.sort(key=lambda name: -_get_layer_order(operations[name]))
        name, first = names[0], operations[names[0]]
        neuron = None if first is None else first.options.get("neuron")
        if neuron and neuron.is_spiking and neuron.model.dynamics.reset == "none":
            # In a leaky readout it is the potential that counts, and not the spikes.
            same_layer = [
                n for n in names if _get_layer_order(operations[n]) == _get_layer_order(first)
            ]
            name = same_layer[-1] if len(same_layer) > 1 else names[-1]
        if len(names) > 1:
            self._assumptions.append(
                f"The module has the results {', '.join(names)}, and {name} is taken as its "
                "output; choose another with output=."
            )
        return name


def _get_layer_order(operation: TracedOperation | None) -> int:
    """When the operation ran. A neuron's states count as the neuron."""
    if operation is not None and operation.operator == "state":
        operation = operation.operands[0].get_whole_operation()
    return -1 if operation is None else operation.order


def _to_tensor(module: torch.nn.Module, values: np.ndarray) -> Tensor:
    """`values` in the floating-point type, and on the device, of the module's parameters."""
    parameters = (value for _, value in module.named_parameters() if value.is_floating_point())
    return torch.tensor(values).to(next(parameters, torch.zeros(0)))
