"""The proof obligations of a build: its modules, with assertions added to their text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from hwgen.builds.synthesis.hierarchy import list_used_modules
from hwgen.builds.verification.formal.secded import generate_secded_proof
from hwgen.errors import HwgenError
from hwgen.templates import render_template
from hwgen_common.formats.manifest import Manifest
from hwgen_common.formats.registers import Register
from hwgen_sim.design import list_verilog_sources
from hwgen_sim.sources import VerilogModule, count_instances, parse_modules

BlockType = Literal["axi", "m_axi", "fifo", "width_converter", "ecc"]

REGISTER_TIMEOUT_CYCLES = 64

_HEADER = re.compile(r"^/// (\w+) \((\w+)\)\n((?:///.*\n)*)", re.MULTILINE)
_PARAMETERS = re.compile(r"^/// Parameters: (.*?)\.$", re.MULTILINE | re.DOTALL)
_DECLARATION = re.compile(r"\b(?:wire|reg) (?:\[\d+:0\] )?(\w+)")
_OUTPUT = re.compile(r"\boutput (?:wire|reg) (?:\[\d+:0\] )?(\w+)")
_MEMORY = re.compile(r"\breg (?:\[(\d+):0\] )?(\w+) \[0:(\d+)\];")
_MEMORY_INITIALIZATION = re.compile(r"^  initial begin\n    for .*\n.*\n  end\n", re.MULTILINE)
_RESET_CONDITION = re.compile(r"^    if \((.*\brst\b.*?)\) ", re.MULTILINE)

Modules = Mapping[str, VerilogModule]


@dataclass(frozen=True)
class ProofObligation:
    """`sources` has assertions in the module `top`. The outputs of `black_boxes` are arbitrary."""

    block: BlockType
    top: str
    sources: dict[str, str]
    black_boxes: tuple[str, ...] = ()


def list_obligations(build_directory: Path, manifest: Manifest) -> Iterator[ProofObligation]:
    texts = [path.read_text() for path in list_verilog_sources(build_directory, manifest)]
    modules = parse_modules(texts)
    if not any(f"/// {manifest.top} (" in text for text in texts):
        raise HwgenError(
            f"{build_directory} has no module headers, which formal proofs need; build it again"
        )
    checker = render_template(
        "formal/axi.sv",
        bus_bits=manifest.wire.bus_bits,
        control_offset=Register.CONTROL.value,
        timeout_cycles=REGISTER_TIMEOUT_CYCLES,
    )
    yield _create_core_obligation("axi", checker, modules, manifest)
    if image := manifest.memory.external:
        checker = render_template(
            "formal/m_axi.sv",
            size=(image.bus_bits // 8).bit_length() - 1,
            image_bytes=image.size_bytes,
            has_self_test=manifest.memory.self_test,
        )
        yield _create_core_obligation("m_axi", checker, modules, manifest)
    yield from list_block_obligations(texts, manifest.top)
    encodings = manifest.memory.encodings.values()
    for data_bits in sorted({e.codeword_data_bits for e in encodings if e.is_secded}):
        yield create_secded_obligation(data_bits)


def list_block_obligations(texts: Sequence[str], top: str) -> Iterator[ProofObligation]:
    """Yield the obligations of the FIFOs and converters under the module `top`."""
    modules = parse_modules(texts)
    headers = {match[1]: match for text in texts for match in _HEADER.finditer(text)}
    creators: dict[str, Callable[[str, Modules, dict[str, int]], ProofObligation]] = {
        "SyncFIFO": partial(_create_fifo_obligation, is_buffered=False),
        "SyncFIFOBuffered": partial(_create_fifo_obligation, is_buffered=True),
        "PipelinedFifo": _create_pipelined_fifo_obligation,
        "WidthConverter": _create_converter_obligation,
    }
    for name in sorted(count_instances(modules, top).keys() & headers.keys()):
        _, class_name, comment = headers[name].groups()
        if class_name in creators:
            pairs = re.findall(r"(\w+)=(\d+)", "".join(_PARAMETERS.findall(comment)))
            yield creators[class_name](name, modules, {key: int(value) for key, value in pairs})


def create_secded_obligation(data_bits: int) -> ProofObligation:
    top = f"secded{data_bits}"
    return ProofObligation("ecc", top, generate_secded_proof(top, data_bits))


def _create_core_obligation(
    block: BlockType, checker: str, modules: Modules, manifest: Manifest
) -> ProofObligation:
    templates = {i.module for m in modules.values() for i in m.instances if "ROWS" in i.parameters}
    black_boxes = templates | {engine.module for engine in manifest.engines}
    names = list_used_modules(manifest.top, modules, black_boxes)
    sources = {name: modules[name].text for name in names}
    sources[manifest.top] = _append_items(sources[manifest.top], checker)
    return ProofObligation(block, manifest.top, sources, tuple(sorted(black_boxes & {*names})))


def _create_fifo_obligation(
    name: str, modules: Modules, parameters: dict[str, int], *, is_buffered: bool
) -> ProofObligation:
    sources, memory_rows = _expose_memory_rows(name, modules)
    sources[name] = _add_checker(
        sources[name],
        "formal/fifo.sv",
        memory_rows=memory_rows,
        is_buffered=is_buffered,
        **parameters,
    )
    return ProofObligation("fifo", name, sources)


def _create_pipelined_fifo_obligation(
    name: str, modules: Modules, parameters: dict[str, int]
) -> ProofObligation:
    sources, memory_rows = _expose_memory_rows(name, modules)
    queue = next(i.module for i in modules[name].instances if i.name == "output_queue")
    depth, width = _find_memory_shape(sources.values())
    queue_sources = {module: modules[module].text for module in count_instances(modules, queue)}
    sources[name] = _add_checker(
        sources[name],
        "formal/pipelined_fifo.sv",
        memory_rows=memory_rows,
        depth=depth,
        width=width,
        queue_depth=_find_memory_shape(queue_sources.values())[0],
    )
    return ProofObligation("fifo", name, sources | queue_sources)


def _find_memory_shape(texts: Iterable[str]) -> tuple[int, int]:
    """Return the rows and the width of the first memory that is declared."""
    high_bit, _, last_row = _MEMORY.findall("".join(texts))[0]
    return int(last_row) + 1, int(high_bit or 0) + 1


def _expose_memory_rows(name: str, modules: Modules) -> tuple[dict[str, str], list[str]]:
    """Return a FIFO's sources, with arbitrary initial rows, and the wires of its memory's copies.

    Each copy of a triplicated memory gets a second read port at `f_address`, for the invariants.
    """
    sources, memory_rows = {name: modules[name].text}, []
    for instance in modules[name].instances:
        if instance.name == "output_queue":
            continue
        memory_rows.append(f"f_row_of_{instance.name}")
        opening = f" {instance.name} ("
        connections = f".f_address(f_address), .f_row({memory_rows[-1]}), "
        sources[name] = sources[name].replace(opening, opening + connections)
        text, opening = modules[instance.module].text, f"module {instance.module} ("
        high_bit, memory, _ = _MEMORY.findall(text)[0]
        ports = f"input wire [31:0] f_address, output wire [{high_bit or 0}:0] f_row,"
        text = text.replace(opening, opening + ports)
        sources[instance.module] = _append_items(text, f"assign f_row = {memory}[f_address];")
    return {key: _MEMORY_INITIALIZATION.sub("", text) for key, text in sources.items()}, memory_rows


def _create_converter_obligation(
    name: str, modules: Modules, parameters: dict[str, int]
) -> ProofObligation:
    text = _add_checker(modules[name].text, "formal/width_converter.sv", **parameters)
    return ProofObligation("width_converter", name, {name: text})


def _add_checker(text: str, template: str, **values: object) -> str:
    names = set(_DECLARATION.findall(text))
    reset = _RESET_CONDITION.search(text)
    checker = render_template(
        template,
        names=names,
        outputs=set(_OUTPUT.findall(text)),
        # The writer declares `<port>_full` where a port omits constant or unused bits.
        signal=lambda port: f"{port}_full" if f"{port}_full" in names else port,
        reset=reset[1] if reset else "rst",
        **values,
    )
    return _append_items(text, checker)


def _append_items(module_text: str, items: str) -> str:
    return f"{module_text.rpartition('endmodule')[0]}{items}\nendmodule\n"
