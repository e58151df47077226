"""Recording what a torch module computes as it runs, including its Python loops over time."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hwgen.errors import HwgenError
from hwgen.importers.pytorch.decompositions import DECOMPOSITIONS, interpolate_linearly
from hwgen.importers.pytorch.neurons import LibraryNeuron, list_neuron_outputs
from hwgen.importers.pytorch.operations import (
    LayoutError,
    Operand,
    TracedOperation,
    describe_module,
)
from hwgen.importers.pytorch.primitives import PrimitiveRecorder
from hwgen.importers.pytorch.provenance import OperationTable, TaggedArray

# These only move or repeat the values of their first argument.
_ROUTING = re.compile(
    "(view|reshape|expand)(_as)?|(un)?(flatten|squeeze)|contiguous|clone|detach|data|repeat|tile"
    "|repeat_interleave|broadcast_to|getitem|(index_)?select|narrow|unbind|split|chunk|flip|roll"
    "|permute|transpose|swapaxes|movedim|t|T|mT|pixel_(un)?shuffle|channel_shuffle"
)
_CASTS = re.compile("to|type(_as)?|(as_)?tensor|float|double|bool|int|long|cpu|requires_grad")
_SYNONYMS = {
    **{f"{prefix}{name}": name for name in ("add", "mul") for prefix in "ri"},
    **dict.fromkeys(("truediv", "itruediv", "idiv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "isub": "sub",
    "subtract": "sub",
    "multiply": "mul",
    "clip": "clamp",
    "mm": "matmul",
    "greater": "gt",
    "greater_equal": "ge",
    "invert": "logical_not",
    "and": "logical_and",
    "or": "logical_or",
}
# The most operations between a layer's weights and its neurons that are searched.
_MAX_WEIGHT_DISTANCE = 16

# A tensor's tags, or the reason why it cannot be imported, which matters only if it is used.
Annotation = Tensor | HwgenError


class Tracer(TorchFunctionMode):
    """Records a module's operations in `table`. Each of `neurons` is recorded as one operation."""

    def __init__(
        self,
        root: torch.nn.Module,
        neurons: Mapping[torch.nn.Module, LibraryNeuron],
        table: OperationTable,
    ) -> None:
        super().__init__()
        self.table = table
        # By label, the steps that each neuron module ran for each of the places that feed it.
        self.neuron_uses: dict[str, dict[Hashable, list[TracedOperation]]] = defaultdict(dict)
        self._neurons = neurons
        self._labels = {module: name for name, module in root.named_modules()}
        self._annotations = WeakIdKeyDictionary()
        self._running: list[torch.nn.Module] = [root]
        self._neuron_depth = 0
        self._primitives = PrimitiveRecorder(table, self.get_array, self._create_template)

    @contextmanager
    def record(self) -> Iterator[None]:
        hooks = [module.register_forward_pre_hook(self._enter_module) for module in self._labels]
        hooks += [module.register_forward_hook(self._leave_module) for module in self._labels]
        try:
            with self:
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def annotate(self, tensor: Tensor, annotation: Annotation | np.ndarray | None) -> None:
        """Tags are laid out as `tensor` is, and are overwritten in place so that views follow."""
        if isinstance(annotation, HwgenError):
            self._annotations[tensor] = annotation
        elif annotation is None:
            self._annotations.pop(tensor, None)
        elif annotation is not self._annotations.get(tensor):
            tags = self._annotations.get(tensor)
            if not isinstance(tags, Tensor) or 0 in tags.stride():
                tags = torch.empty_like(tensor, dtype=torch.int64, device="cpu")
            self._annotations[tensor] = tags.copy_(torch.as_tensor(annotation).reshape(tags.shape))

    def is_traced(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._annotations

    def get_last_operation(self, tensor: Tensor) -> TracedOperation | None:
        """The latest of the operations that produced the values of `tensor`."""
        tags = self._annotations.get(tensor)
        last_tag = int(tags.numpy().max(initial=0)) if isinstance(tags, Tensor) else 0
        return self.table.get_operation(last_tag) if last_tag else None

    def get_array(self, value: Tensor | float) -> TaggedArray:
        """Raises the recorded error of a tensor that cannot be imported."""
        if not isinstance(value, Tensor):
            return TaggedArray(np.asarray(value, np.float64))
        tags = self._annotations.get(value)
        if isinstance(tags, HwgenError):
            raise tags
        values = value.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
        return TaggedArray(values.numpy(), None if tags is None else tags.numpy())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._neuron_depth:
            return func(*args, **kwargs)
        # A wrapper such as Brevitas's QuantTensor unwraps itself, and then calls `func` again.
        if wrappers := [cls for cls in types if not issubclass(cls, Tensor)]:
            with self:
                return wrappers[0].__torch_function__(func, types, args, kwargs)  # type: ignore[attr-defined]
        full_name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # type: ignore[attr-defined]
        name = _SYNONYMS.get(full_name.strip("_"), full_name.strip("_"))
        traced = [item for item in list_tensors([args, kwargs]) if item in self._annotations]
        if not traced or name.endswith("_like") or name.startswith("new_"):
            result = func(*args, **kwargs)
            if name in ("rand", "rand_like"):
                self._primitives.mark_uniform(result)
            return result
        # An in-place call overwrites its operand, so it is recorded before it runs.
        annotations: Sequence[Annotation | np.ndarray | None]
        try:
            for tensor in traced:
                if isinstance(error := self._annotations[tensor], HwgenError):
                    raise error
            annotations = self._record_call(func, name, args, kwargs)
        except HwgenError as error:
            annotations = [error]
        except (NotImplementedError, TypeError) as error:
            annotations = [self._create_unsupported_error(func, name, error)]
        result = func(*args, **kwargs)
        outputs = list(list_tensors(args[0] if name == "setitem" else result))
        for index, output in enumerate(outputs):
            annotation = annotations[min(index, len(annotations) - 1)]
            if isinstance(annotation, Tensor) and output not in self._annotations:
                self._annotations[output] = annotation
            else:
                self.annotate(output, annotation)
        return result

    def _record_call(
        self, func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Sequence[Annotation | np.ndarray | None]:
        """The annotation of each tensor that the call returns."""
        if _ROUTING.fullmatch(name):
            if not name.endswith("_as") and any(map(self.is_traced, list_tensors(args[1:]))):
                raise NotImplementedError("indices that depend on the input")
            if not self.is_traced(args[0]):
                return [None]
            return list(list_tensors(func(self._get_tags(args[0]), *args[1:], **kwargs)))
        if _CASTS.fullmatch(name):
            return [self._get_tags(args[0]).clone() if self.is_traced(args[0]) else None]
        if name in ("cat", "stack"):
            return [func([self._get_tags(tensor) for tensor in args[0]], *args[1:], **kwargs)]
        if name in ("setitem", "copy", "zero", "fill"):
            return [self._record_assignment(name, *args)]
        if name == "pad":
            options = {
                **dict(zip(("pad", "mode"), args[1:], strict=False)),
                **kwargs,
                "value": None,
            }
            return [func(self._get_tags(args[0]).double(), **options).long()]
        if name == "interpolate" and kwargs["mode"].startswith("nearest"):
            return [func(self._get_tags(args[0]).double(), *args[1:], **kwargs).long()]
        if (annotations := self._primitives.record(func, name, args, kwargs)) is not None:
            return annotations
        decompose = DECOMPOSITIONS.get(name)
        if name == "interpolate" and kwargs["mode"] in ("linear", "bilinear"):
            decompose = interpolate_linearly
        if decompose is None:
            raise NotImplementedError
        with self:
            results = list(list_tensors(decompose(*args, **kwargs)))
        return [self.get_array(result).tags for result in results]

    def _record_assignment(self, name: str, target: Tensor, *args: Any) -> Annotation | np.ndarray:
        index, value = args[:2] if name == "setitem" else (..., args[0] if args else 0)
        tags = self._get_tags(target)
        if self.is_traced(index):  # membrane[membrane > threshold] = 0
            if index.dtype != torch.bool or torch.as_tensor(value).numel() != 1:
                raise NotImplementedError("indices that depend on the input")
            with self:
                result = target.masked_fill(index, value)
            return self._annotations[result].numpy()
        tags[index] = self._get_tags(value) if isinstance(value, Tensor) else 0
        return tags

    def _get_tags(self, tensor: Tensor) -> Tensor:
        tags = self._annotations.get(tensor)
        return torch.zeros_like(tensor, dtype=torch.int64, device="cpu") if tags is None else tags

    def _create_unsupported_error(
        self, func: Callable[..., Any], name: str, error: Exception
    ) -> HwgenError:
        module = self._running[-1]
        description = describe_module(self._labels[module])
        if isinstance(func, torch._ops.OpOverload):
            return HwgenError(
                f"{description} is a {type(module).__name__}, whose equations hwgen does not know "
                f"and whose compiled kernel {func} it cannot trace; write it with torch functions"
            )
        reasons = error.args if isinstance(error, NotImplementedError) else ()
        detail, hint = (
            (f" with {reasons[0]}" if reasons else ""),
            "".join(f"; {r}" for r in reasons[1:]),
        )
        return HwgenError(
            f"{description} uses {name}{detail}, which hwgen cannot map to the hardware{hint}"
        )

    def _create_template(self, operator: str) -> TracedOperation:
        label = self._labels[self._running[-1]]
        return TracedOperation(operator, (), label=label, site=(_get_call_stack(), operator, label))

    def _enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        self._running.append(module)
        self._neuron_depth += module in self._neurons

    def _leave_module(self, module: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None:
        if module in self._neurons:
            if self._neuron_depth == 1 and args:
                outputs = list_neuron_outputs(module, result)
                try:
                    self._record_neuron(module, args[0], outputs)
                except HwgenError as error:
                    for tensor in outputs.values():
                        self.annotate(tensor, error)
            self._neuron_depth -= 1
        self._running.pop()

    def _record_neuron(
        self, module: torch.nn.Module, inputs: Any, outputs: Mapping[str, Tensor]
    ) -> None:
        neuron, table = self._neurons[module], self.table
        template = self._create_template("neuron")
        array = self.get_array(inputs if isinstance(inputs, Tensor) else inputs.value)
        tags = np.zeros(array.values.shape, np.int64) if array.tags is None else array.tags
        values, tags, output = (
            neuron.arrange_steps(part, table.batch_size)
            for part in (array.values, tags, self.get_array(outputs["output"]).values)
        )
        is_batched = tags.ndim > 2 and tags.shape[1] == table.batch_size
        if not is_batched or any(
            (tags[:, sample] % table.batch_size != sample)[tags[:, sample] > 0].any()
            for sample in range(table.batch_size)
        ):
            raise LayoutError(
                f"{describe_module(template.label)} does not get one row per step and sample"
            )
        step_tags: dict[str, list[np.ndarray]] = {part: [] for part in outputs}
        for step in range(len(tags)):
            row = TaggedArray(values[step, 0], tags[step, 0])
            operation = replace(
                template,
                shape=output.shape[2:],
                operands=(table.create_operand(template.label, row),),
                options={"neuron": neuron},
            )
            step_tags["output"].append(table.append(operation))
            use = (template.site, _find_weight_site(operation))
            self.neuron_uses[template.label].setdefault(use, []).append(table.operations[-1])
            operands = (Operand.from_operation(table.operations[-1]),)
            for part in outputs.keys() - {"output"}:
                state = TracedOperation(
                    "state", operation.shape, operands, template.label, (template.site, part)
                )
                step_tags[part].append(table.append(replace(state, options={"part": part})))
        for part, tensor in outputs.items():
            stacked = np.stack(step_tags[part], int(neuron.step_axis == 1))
            if tensor.numel() in (stacked.size, step_tags[part][-1].size):
                self.annotate(tensor, None)
                is_last_step = tensor.numel() != stacked.size
                self.annotate(tensor, step_tags[part][-1] if is_last_step else stacked)


def _find_weight_site(operation: TracedOperation) -> Hashable:
    """The site of the weights that feed `operation`, along its most recent operands."""
    for _ in range(_MAX_WEIGHT_DISTANCE):
        sources = [part.operation for operand in operation.operands for part in operand.parts]
        if not sources:
            break
        operation = max(sources, key=lambda source: source.order)
        if operation.operator in ("linear", "conv", "neuron"):
            return operation.site
    return None


def list_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_tensors(item)


@cache
def _list_positions(code: CodeType) -> list[Hashable]:
    return list(code.co_positions())


def _get_call_stack() -> int:
    """A hash of the source positions of the running calls, which every loop iteration shares."""
    positions = []
    frame = inspect.currentframe()
    while frame is not None:
        positions.append((id(frame.f_code), _list_positions(frame.f_code)[frame.f_lasti // 2]))
        frame = frame.f_back
    return hash(tuple(positions))
