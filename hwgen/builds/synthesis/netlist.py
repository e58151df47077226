"""Resources and logic depth of a module in Yosys's JSON, given those of its submodules."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NotRequired, TypedDict

from hwgen.builds.synthesis.cells import CELL_RESOURCES, count_levels_through, list_lut_inputs

# As a path's start point or end point: any register inside the module.
REGISTER = ""

Depths = dict[str, int]  # the most LUT levels from each start point: an input port, or REGISTER
FanIn = list[tuple[Hashable, int]]  # a vertex's predecessors, with the LUT levels from each


class YosysCell(TypedDict):
    type: str
    parameters: NotRequired[dict[str, str]]
    port_directions: dict[str, str]
    connections: dict[str, list[int | str]]


class YosysPort(TypedDict):
    direction: str
    bits: list[int | str]


class YosysModule(TypedDict):
    ports: dict[str, YosysPort]
    cells: dict[str, YosysCell]


@dataclass(frozen=True)
class ModuleSummary:
    resources: dict[str, int]
    paths: dict[str, Depths]  # by end point: an output port, or REGISTER
    critical_path_ps: int = 0  # the longest that `sta` found in this module or one below it

    @property
    def logic_levels(self) -> int:
        """The deepest path, assuming registers outside the ports."""
        return max((n for depths in self.paths.values() for n in depths.values()), default=0)


def summarize_module(
    module: YosysModule, submodules: Mapping[str, ModuleSummary], critical_path_ps: int = 0
) -> ModuleSummary:
    resources: Counter[str] = Counter()
    fan_ins: dict[Hashable, FanIn] = {REGISTER: []}
    start_depths: dict[Hashable, Depths] = {}
    for name, cell in module["cells"].items():
        cell_type, nets = cell["type"], cell["connections"]
        if summary := submodules.get(cell_type):
            resources.update(summary.resources)
            critical_path_ps = max(critical_path_ps, summary.critical_path_ps)
            for end_point, depths in summary.paths.items():
                vertex = (name, end_point)
                start_depths[vertex] = {REGISTER: depths.get(REGISTER, 0)}
                fan_ins[vertex] = [(n, d) for port, d in depths.items() for n in nets.get(port, ())]
                fan_ins.update((net, [(vertex, 0)]) for net in nets.get(end_point, ()))
            fan_ins[REGISTER].append(((name, REGISTER), 0))
            continue
        resources.update(CELL_RESOURCES[cell_type])
        if cell_type == "LUT6_2":  # an output is independent of the inputs that only the other uses
            for output, input_count in (("O5", 5), ("O6", 6)):
                inputs = list_lut_inputs(cell["parameters"]["INIT"], input_count)
                lut_fan_in: FanIn = [(net, 1) for port in inputs for net in nets[port]]
                fan_ins.update((net, lut_fan_in) for net in nets.get(output, ()))
            continue
        if cell_type == "CARRY4":  # bit n is independent of the inputs above n
            for index in range(4):
                carry_inputs = [
                    *nets.get("CI", ()),
                    *nets.get("CYINIT", ()),
                    *nets["S"][: index + 1],
                ]
                for output, data_count in (("O", index), ("CO", index + 1)):
                    for net in nets.get(output, [])[index : index + 1]:
                        fan_ins[net] = [
                            (n, 0) for n in carry_inputs + nets.get("DI", [])[:data_count]
                        ]
            continue
        outputs = [port for port in nets if cell["port_directions"][port] == "output"]
        combinational: FanIn = []
        for port in nets.keys() - outputs:
            levels = count_levels_through(cell_type, port, cell.get("parameters", {}))
            fan_in = fan_ins[REGISTER] if levels is None else combinational
            fan_in.extend((net, levels or 0) for net in nets[port])
        if combinational:
            fan_ins.update((net, combinational) for port in outputs for net in nets[port])

    end_points = {REGISTER: REGISTER}
    for name, module_port in module["ports"].items():
        if module_port["direction"] == "input":
            start_depths.update((net, {name: 0}) for net in module_port["bits"])
        else:
            end_points[name] = f"port {name}"
            fan_ins[end_points[name]] = [(net, 0) for net in module_port["bits"]]
    longest = _find_longest_paths(fan_ins, start_depths)
    paths = {name: longest[vertex] for name, vertex in end_points.items()}
    return ModuleSummary(dict(resources), paths, critical_path_ps)


def _find_longest_paths(
    fan_ins: Mapping[Hashable, FanIn], start_depths: Mapping[Hashable, Depths]
) -> dict[Hashable, Depths]:
    longest: dict[Hashable, Depths] = {}
    from_register = {REGISTER: 0}
    graph = {vertex: [net for net, _ in fan_in] for vertex, fan_in in fan_ins.items()}
    for vertex in TopologicalSorter(graph).static_order():
        if vertex not in fan_ins:
            longest[vertex] = start_depths.get(vertex, from_register)
            continue
        longest[vertex] = depths = dict(start_depths.get(vertex, {}))
        for net, levels in fan_ins[vertex]:
            for start_point, depth in longest[net].items():
                if depth + levels > depths.get(start_point, -1):
                    depths[start_point] = depth + levels
    return longest
