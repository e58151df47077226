"""The comment above each module: its purpose, ports and latency."""

import heapq
import itertools
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

from hwgen.hardware.hdl.layout import LINE_WIDTH
from hwgen.hardware.hdl.netlist import (
    Bits,
    InstanceCell,
    ModuleNetlist,
    NetlistPort,
    OperationCell,
    RegisterCell,
    iterate_statement_bits,
)

_ASCII_SYMBOLS = str.maketrans(
    {"−": "-", "×": "x", "Σ": "sum of", "≥": ">=", "≤": "<=", "→": "->", "±": "+/-", "`": ""}
)
_TEXT_WIDTH = LINE_WIDTH - len("/// ")


class DataPaths:
    """The fewest registers on a data path from each input port to an output port.

    Enables and resets are not data. `modules` has the paths of the modules that are instantiated;
    any other module counts as one register if it has a clock.
    """

    def __init__(
        self, netlist: ModuleNetlist, port_names: dict[str, str], modules: Mapping[str, "DataPaths"]
    ) -> None:
        self._netlist, self._modules = netlist, modules
        self._results: dict[str, dict[str, int]] = {}
        self.port_names = port_names  # each netlist port's name in the HDL

    def count_registers(self, output_name: str) -> dict[str, int]:
        """Return the count by input port. Ports have their HDL names."""
        if output_name not in self._results:
            ports = {self.port_names[name]: port for name, port in self._netlist.ports.items()}
            distances = self._search_backwards(ports[output_name].bits)
            self._results[output_name] = {
                name: min(distances[bit] for bit in bits if bit in distances)
                for name, (direction, bits) in ports.items()
                if direction == "input" and not distances.keys().isdisjoint(bits)
            }
        return self._results[output_name]

    def _search_backwards(self, output_bits: Bits) -> dict[int, int]:
        netlist = self._netlist
        drivers: dict[int, tuple[InstanceCell | OperationCell | RegisterCell, str]]
        drivers = {bit: (cell, "") for bit, cell in netlist.map_drivers().items()}
        for instance in netlist.instances:
            for port, bits in instance.outputs.items():
                drivers.update(dict.fromkeys(bits, (instance, port)))
        distances: dict[int, int] = {}
        visited: set[object] = {None}
        order = itertools.count()
        queue = [(0, next(order), output_bits)]
        while queue:
            distance, _, bits = heapq.heappop(queue)
            new_bits = {bit for bit in bits if bit > 1 and bit not in distances}
            distances.update(dict.fromkeys(new_bits, distance))
            for driver in {drivers.get(bit) for bit in new_bits} - visited:
                assert driver is not None
                visited.add(driver)
                cell, port = driver
                if isinstance(cell, InstanceCell):
                    counts = dict.fromkeys(cell.inputs, int("clk" in cell.inputs))
                    if cell.module in self._modules:
                        counts = self._modules[cell.module].count_registers(port)
                    edges = [(count, cell.inputs.get(name, ())) for name, count in counts.items()]
                elif isinstance(cell, RegisterCell):
                    edges = [(1, tuple(iterate_statement_bits(cell.body, conditions=False)))]
                elif cell.memory and cell.memory.writes:
                    edges = [(1, write.data) for write in cell.memory.writes]
                else:
                    edges = [(0, cell.get_input_bits())]
                for count, sources in edges:
                    heapq.heappush(queue, (distance + count, next(order), sources))
        return distances


def create_header(name: str, netlist: ModuleNetlist, summary: str, paths: DataPaths) -> list[str]:
    """Return the comment's lines, in ASCII. `summary` keeps its line breaks."""
    description = netlist.scope.description
    parameters = ", ".join(f"{key}={value}" for key, value in description.parameters)
    paragraphs = [
        [f"{name} ({description.class_name})", *summary.splitlines()],
        *([" ".join(text.split())] for text in description.purpose.split("\n\n") if text),
        [
            *([f"Parameters: {parameters}."] if parameters else []),
            *_describe_ports(netlist),
            f"Latency: {_describe_latency(netlist, paths)}.",
        ],
    ]
    lines = []
    for paragraph in paragraphs:
        for text in paragraph:
            text = unicodedata.normalize("NFKD", text.translate(_ASCII_SYMBOLS))
            text = "".join(c if " " <= c <= "~" else "?" for c in text).rstrip("\\")
            indent = "  " if len(paragraph) > 1 else ""
            lines += textwrap.wrap(text, _TEXT_WIDTH, subsequent_indent=indent)
        lines.append("")
    return lines[:-1]


def _describe_ports(netlist: ModuleNetlist) -> list[str]:
    """List the ports by direction, with the members of each interface as one entry."""
    interfaces: defaultdict[str, dict[str, NetlistPort]] = defaultdict(dict)
    for name, port in netlist.ports.items():
        interface, _, member = name.partition("$")[0].partition("__")
        interfaces[interface][member] = port
    entries = defaultdict(list)
    for interface, members in interfaces.items():
        data = members.get("") or members.get("payload") or members.get("tdata")
        if data is None:
            count = f"{len(members)} signals" if len(members) > 3 else ", ".join(members)
            entries["Buses"].append(f"{interface} ({count})")
            continue
        details = [f"{len(data.bits)} bits"] if len(data.bits) > 1 else []
        if "" not in members:
            details.insert(0, "AXI4-Stream" if "tdata" in members else "valid/ready stream")
        entry = f"{interface} ({', '.join(details)})" if details else interface
        entries["Inputs" if data.direction == "input" else "Outputs"].append(entry)
    titles = [title for title in ("Inputs", "Outputs", "Buses") if title in entries]
    return [f"{title}: {', '.join(entries[title])}." for title in titles]


def _describe_latency(netlist: ModuleNetlist, paths: DataPaths) -> str:
    latency = netlist.scope.description.latency
    if latency is not None:
        return f"{latency} cycle{'s' * (latency != 1)}"

    def rank_port(name: str) -> tuple[bool, int]:
        return not name.endswith(("payload", "tdata")), -len(netlist.ports[name].bits)

    ranked = sorted(netlist.ports, key=rank_port)
    outputs = [
        paths.port_names[name] for name in ranked if netlist.ports[name].direction == "output"
    ]
    for output in outputs:
        counts = paths.count_registers(output)
        for source in (paths.port_names[name] for name in ranked):
            if source in counts and source not in ("clk", "rst"):
                registers = f"{counts[source]} register{'s' * (counts[source] != 1)}"
                return f"the shortest data path from {source} to {output} has {registers}"
    return "no data path leads from an input to an output"
