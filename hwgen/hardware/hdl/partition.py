"""Splitting a flattened netlist into one netlist per scope, with ports named after its signals."""

import itertools
from collections import defaultdict

from hwgen.hardware.hdl.netlist import (
    Bits,
    Direction,
    HierarchyScope,
    InstanceCell,
    ModuleNetlist,
    NetlistPort,
    get_output_bits,
)


def partition_netlist(flat: ModuleNetlist) -> ModuleNetlist:
    """Return the top module. Each non-empty scope below it is an instance with a `submodule`."""
    modules = {scope: ModuleNetlist(scope) for scope in flat.scopes}
    for group in ("operations", "registers", "memories", "instances"):
        for cell in getattr(flat, group):
            getattr(modules[cell.scope], group).append(cell)
    modules[flat.scope].ports = flat.ports
    crossing_bits = _find_crossing_bits(flat) if len(flat.scopes) > 1 else {}
    submodules: defaultdict[HierarchyScope, list[InstanceCell]] = defaultdict(list)
    for scope in flat.scopes[1:]:
        module = modules[scope]
        if (scope, "output") not in crossing_bits and not _contains_instance(flat, scope):
            continue
        assert scope.parent is not None
        instance = InstanceCell(scope.parent, scope.name, "", {}, {}, submodule=module)
        for name, bits in _group_into_ports(scope, crossing_bits.get((scope, "input"), set())):
            name = _add_port(module, name, NetlistPort("input", bits))
            instance.inputs[name] = bits
        for name, bits in _group_into_ports(scope, crossing_bits.get((scope, "output"), set())):
            name = _add_port(module, name, NetlistPort("output", bits))
            instance.outputs[name] = tuple(bit or flat.create_bits(1)[0] for bit in bits)
        module.ports = _group_by_interface(module.ports)
        submodules[scope.parent].append(instance)
    for scope, instances in submodules.items():
        modules[scope].instances += instances
    return modules[flat.scope]


def _add_port(module: ModuleNetlist, name: str, port: NetlistPort) -> str:
    name = f"{name}${len(module.ports)}" if name in module.ports else name
    module.ports[name] = port
    return name


def _group_by_interface(ports: dict[str, NetlistPort]) -> dict[str, NetlistPort]:
    interfaces = [name.partition("__")[0] for name in ports]
    return dict(
        sorted(ports.items(), key=lambda port: interfaces.index(port[0].partition("__")[0]))
    )


def _list_ancestors(scope: HierarchyScope | None) -> list[HierarchyScope]:
    return [scope, *_list_ancestors(scope.parent)] if scope else []


def _contains_instance(flat: ModuleNetlist, scope: HierarchyScope) -> bool:
    return any(scope in _list_ancestors(instance.scope) for instance in flat.instances)


def _find_crossing_bits(flat: ModuleNetlist) -> dict[tuple[HierarchyScope, Direction], set[int]]:
    owners: dict[int, HierarchyScope] = {}
    reads: defaultdict[HierarchyScope, set[int]] = defaultdict(set)
    for cell in flat.list_cells():
        if cell.scope is not flat.scope:
            owners.update(dict.fromkeys(get_output_bits(cell), cell.scope))
        reads[cell.scope].update(cell.get_input_bits())
    for port in flat.ports.values():
        if port.direction == "output":
            reads[flat.scope].update(port.bits)
    crossing: defaultdict[tuple[HierarchyScope, Direction], set[int]] = defaultdict(set)
    for reader, bits in reads.items():
        bits_by_owner = defaultdict(list)
        for bit in bits - {0, 1}:
            bits_by_owner[owners.get(bit, flat.scope)].append(bit)
        for owner, owned_bits in bits_by_owner.items():
            above_reader, above_owner = set(_list_ancestors(reader)), set(_list_ancestors(owner))
            for scope in above_reader - above_owner:
                crossing[scope, "input"].update(owned_bits)
            for scope in above_owner - above_reader:
                crossing[scope, "output"].update(owned_bits)
    return crossing


def _group_into_ports(scope: HierarchyScope, bits: set[int]) -> list[tuple[str, Bits]]:
    """Cover `bits` with the scope's wires. A port has 0 where its wire has any other bit."""
    preferred = ("clk", "rst", *scope.description.interface)
    ranks = {name: rank for rank, name in enumerate(preferred)}
    wires = sorted(
        scope.wires,
        key=lambda wire: (
            ranks.get(wire.name.partition("$")[0], len(ranks)),
            not bits.issuperset(wire.bits),
        ),
    )
    remaining, ports = set(bits), []
    for wire in wires:
        if remaining.isdisjoint(wire.bits):
            continue
        port_bits = []
        for bit in wire.bits:
            port_bits.append(bit if bit in remaining else 0)
            remaining.discard(bit)
        while not port_bits[-1]:
            port_bits.pop()
        ports.append((wire.name.partition("$")[0], tuple(port_bits)))
    for _, run in itertools.groupby(enumerate(sorted(remaining)), lambda pair: pair[1] - pair[0]):
        ports.append(("shared_term", tuple(bit for _, bit in run)))
    return ports
