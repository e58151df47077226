"""The base class of pipeline stages: field validation, and serialisation to a model file."""

import dataclasses
from types import ModuleType
from typing import ClassVar, Self, get_args, get_type_hints

import numpy as np
from pydantic import TypeAdapter

from hwgen_common.errors import HwgenError
from hwgen_common.formats.model_file import Tensors
from hwgen_common.formats.versioning import Document


def load_kernels() -> ModuleType:
    """The Numba kernels. Importing Numba is slow, so it is deferred until samples arrive."""
    from hwgen_host.pipeline import kernels

    return kernels


def store_as(key: str, *, optional: bool = False) -> dict[str, object]:
    """Field metadata: the field's `key` in a model file.

    An `optional` key is newer than format version 1. It is omitted while the field has its
    default, which must therefore mean version 1's behaviour.
    """
    return {"key": key, "optional": optional}


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A field holds a JSON value, an array or another stage. `tag` is the stage's stored name."""

    tag: ClassVar[str]

    def _serialize(self, path: str, tensors: Tensors) -> Document:
        document: Document = {"stage": self.tag}
        for field in dataclasses.fields(self):
            key, value = field.metadata["key"], getattr(self, field.name)
            if isinstance(value, np.ndarray):
                tensors[f"{path}/{key}"] = value
            elif isinstance(value, Stage):
                document[key] = value._serialize(f"{path}/{key}", tensors)
            elif not field.metadata["optional"] or value != field.default:
                document[key] = np.asarray(value).tolist()
        return document

    @classmethod
    def _deserialize(cls, path: str, document: Document, tensors: Tensors) -> Self:
        fields = {field.metadata["key"]: field for field in dataclasses.fields(cls)}
        if unknown_keys := document.keys() - {"stage", *fields}:
            raise ValueError(f"{path} has the unknown key {min(unknown_keys)!r}; upgrade hwgen")
        arguments: Document = {}
        annotations = get_type_hints(cls)
        for key, field in fields.items():
            field_path, value = f"{path}/{key}", document.get(key)
            field_types = get_args(field.type) or (field.type,)
            stage_types = [stage for stage in Stage.__subclasses__() if stage in field_types]
            stored_tag = value.get("stage") if isinstance(value, dict) else None
            matches = [stage for stage in stage_types if stage.tag == stored_tag]
            if np.ndarray in field_types and field_path in tensors:
                arguments[field.name] = tensors[field_path]
            elif matches:
                arguments[field.name] = matches[0]._deserialize(field_path, document[key], tensors)
            elif key in document and value is None and type(None) in field_types:
                arguments[field.name] = None
            elif key in document and not stage_types and np.ndarray not in field_types:
                arguments[field.name] = TypeAdapter(annotations[field.name]).validate_python(value)
            elif key in document or not field.metadata["optional"]:
                raise ValueError(f"{field_path} is missing or has an unknown type")
        return cls(**arguments)

    def _check_range(self, field: str, low: float, high: float) -> None:
        value = getattr(self, field)
        if value is not None and not low <= value <= high:
            raise HwgenError(f"{self._describe(field)} must be {low:g} to {high:g}, not {value}")

    def _check_choice(self, field: str, literal_type: object) -> None:
        if (value := getattr(self, field)) not in get_args(literal_type):
            choices = ", ".join(get_args(literal_type))
            raise HwgenError(f"{self._describe(field)} must be one of {choices}, not {value!r}")

    def _freeze_array(self, field: str, dtype: type) -> None:
        """Convert `field`, unless it is None, to a read-only array of finite numbers."""
        if getattr(self, field) is None:
            return
        values: np.ndarray = np.array(getattr(self, field), dtype, order="C")
        if not values.size or not np.isfinite(values).all():
            raise HwgenError(f"{self._describe(field)} must hold finite numbers")
        values.flags.writeable = False
        object.__setattr__(self, field, values)

    def _describe(self, field: str) -> str:
        return f"{type(self).__name__}.{field}"
