"""The C99 driver of a core."""

import math
from pathlib import Path

import numpy as np

from hwgen.network.model import Model
from hwgen.templates import render_template
from hwgen_common.formats import registers
from hwgen_common.formats.contents import list_all_banks, read_bank
from hwgen_common.formats.manifest import Manifest
from hwgen_host.core_access import requires_load
from hwgen_sim.design import get_loadable_banks

_PIXEL_RANGE = (0, 255)


def generate_driver_files(
    build_directory: Path, manifest: Manifest, model: Model
) -> dict[str, str]:
    """Return each file's text by its path in the build directory."""
    prefix, wire, network_input = manifest.prefix, manifest.wire, model.network.input
    low, high = _PIXEL_RANGE if wire.takes_raw_pixels else (network_input.low, network_input.high)
    input_shape, output_shape = (wire.frames, *wire.input.shape), (wire.steps, *wire.output.shape)
    loadable_banks = get_loadable_banks(manifest)
    labels = model.pipeline.decoder.labels if wire.on_chip else None
    values = {
        "p": prefix,
        "P": prefix.upper(),
        "manifest": manifest,
        "wire": wire,
        "memory": manifest.memory,
        "registers": registers,
        "requires_load": requires_load(manifest),
        "banks": list_all_banks(manifest) if loadable_banks else (),
        "loadable_banks": loadable_banks,
        "input_low": low,
        "input_high": high,
        "input_type": f"{wire.input.dtype.name}_t",
        "input_shape": list(input_shape),
        "input_count": math.prod(input_shape),
        "output_shape": list(output_shape),
        "output_count": math.prod(output_shape),
        "labels": [_escape_c_string(str(label)) for label in labels or ()],
    }
    files = {
        f"include/{prefix}_driver.h": render_template("embedding/driver.h", **values),
        f"driver/{prefix}_driver.c": render_template("embedding/driver.c", **values),
    }
    if loadable_banks:
        banks = [
            (b.name, _format_rows(read_bank(build_directory, b))) for b in loadable_banks.values()
        ]
        text = render_template("embedding/contents.c", p=prefix, banks=banks)
        files[f"driver/{prefix}_contents.c"] = text
    return files


def _format_rows(words: np.ndarray) -> str:
    """Format [row, word] words as C initialisers, one row per line."""
    line = "   " + " 0x%08x," * words.shape[1] + "\n"
    return line * len(words) % tuple(words.ravel().tolist())


def _escape_c_string(text: str) -> str:
    """Octal escapes also prevent trigraphs."""
    return "".join(
        chr(byte)
        if chr(byte).isascii() and (chr(byte).isalnum() or byte in b" _-.")
        else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )
