"""NumPy's .npz files, read without unpickling."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from hwgen_common.errors import HwgenError
from hwgen_host.inputs.checks import check_size, wrap_read_errors


def list_array_names(path: Path) -> list[str]:
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_arrays(
    path: Path, names: Iterable[str], *, allow_strings: bool = False
) -> list[np.ndarray]:
    """The finite, numeric arrays `names`. Each size is checked before memory is allocated."""
    stored_names = list_array_names(path)
    arrays = []
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        for name in names:
            if name not in stored_names:
                contents = ", ".join(stored_names) or "nothing"
                raise HwgenError(f"{path} lacks {name}; it holds {contents}")
            with archive.open(f"{name}.npy") as member:
                if npy.read_magic(member) == (1, 0):
                    shape, _, dtype = npy.read_array_header_1_0(member)
                else:
                    shape, _, dtype = npy.read_array_header_2_0(member)
                if dtype.kind not in ("biufUS" if allow_strings else "biuf"):
                    hint = "; save strings with .astype(str)" * allow_strings
                    raise HwgenError(f"{path}: {name} holds {dtype}, not numbers{hint}")
                check_size(f"{path}: {name}", math.prod(shape) * dtype.itemsize)
                member.seek(0)
                arrays.append(npy.read_array(member, allow_pickle=False))
            if dtype.kind == "f" and not np.isfinite(arrays[-1]).all():
                raise HwgenError(f"{path}: {name} holds NaN or infinity")
    return arrays
