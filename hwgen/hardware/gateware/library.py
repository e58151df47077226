"""The modules of one design, from Amaranth components and templates, as Verilog or VHDL."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from amaranth import ClockSignal, Const, Instance, ResetSignal, Shape, Value
from amaranth.hdl import ValueLike
from amaranth.lib import wiring

from hwgen.hardware.gateware.memory.inferred import DieLink, InferredMemories, InferredMemoryOptions
from hwgen.hardware.hdl.elaboration import elaborate_component
from hwgen.hardware.hdl.headers import DataPaths, create_header
from hwgen.hardware.hdl.lowering import lower_netlist
from hwgen.hardware.hdl.names import NameScope
from hwgen.hardware.hdl.netlist import InstanceCell, ModuleNetlist
from hwgen.hardware.hdl.partition import partition_netlist
from hwgen.hardware.hdl.rtlil import read_rtlil
from hwgen.hardware.hdl.simplification import simplify_netlist
from hwgen.hardware.hdl.syntax import HdlInstance, HdlModule
from hwgen.hardware.hdl.triplication import Triplication, triplicate_state
from hwgen.hardware.hdl.verilog import format_verilog_module
from hwgen.hardware.hdl.vhdl import EntityBinding, format_vhdl_entity
from hwgen.templates import render_template
from hwgen_common.formats.memory_records import BankExtent

_VECTOR_PORT = re.compile(r"^ *(?:input|output) [\w ]*\[.*?\] *(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class GeneratedModule:
    syntax: HdlModule
    header: list[str]
    port_names: dict[str, str]  # the HDL name of each of Amaranth's ports


@dataclass(frozen=True)
class _TemplateModule:
    template: str
    values: dict[str, object]
    verilog: str


class Library:
    """The modules of one design, each named `<prefix>_<name>`.

    A component is elaborated once however many instances it has, which keeps designs of thousands
    of lanes quick to generate. Its submodules become modules too, one for all identical ones. A
    port's name is its signature path joined by `_`.

    `triplicate` is the default of `define`'s parameter.
    """

    def __init__(
        self,
        prefix: str,
        triplicate: Triplication = "none",
        memory_options: InferredMemoryOptions | None = None,
    ) -> None:
        self.prefix = prefix
        self.open_modules: list[InferredMemories] = []  # those being defined, the outermost first
        self.fifo_banks: dict[str, list[BankExtent]] = {}  # of each `define`d module
        self._memory_options = memory_options or InferredMemoryOptions()
        self.modules: dict[str, GeneratedModule] = {}  # each after those that it instantiates
        self.rtlil: dict[str, str] = {}  # Amaranth's netlist of each `define`d module
        self._templates: dict[str, _TemplateModule] = {}
        self._triplication = triplicate
        self._data_paths: dict[str, DataPaths] = {}
        self._submodule_names: dict[tuple[object, HdlModule], str] = {}
        self._module_names = NameScope()

    def define(
        self,
        name: str,
        component: wiring.Component,
        header: str = "",
        *,
        triplicate: Triplication | None = None,
    ) -> Callable[..., Instance]:
        """Add a module, and return a function that instantiates it from a value for each port.

        That function's `clk` and `rst` default to the `sync` domain's. `header` is added to the
        module's comment. `triplicate` is `none`, `control` (registers that have a reset) or `all`
        (every register and inferred memory); modules that `component` defines inherit it.
        """
        module = f"{self.prefix}_{name}"
        inherited, level = self._triplication, triplicate or self._triplication
        if level not in get_args(Triplication):
            raise ValueError(f"triplicate must be one of {get_args(Triplication)}, not {level!r}")
        self._module_names.allocate(module)
        self._triplication = level
        self.open_modules.append(memories := InferredMemories(self._memory_options))
        try:
            self.rtlil[module], hierarchy = elaborate_component(component, module, memories)
            netlist = read_rtlil(self.rtlil[module], hierarchy)
            for instance in netlist.instances:
                self._bind_instance(netlist, instance, level)
        finally:
            self._triplication = inherited
            self.open_modules.pop()
        self.fifo_banks[module] = memories.banks
        has_clock = "clk" in netlist.ports
        simplify_netlist(netlist)
        triplicate_state(netlist, level)
        ports = _flatten_ports(component)
        _arrange_ports(
            netlist, [*(amaranth_name for _, amaranth_name, _ in ports.values()), *memories.ports]
        )
        self._add_module(module, partition_netlist(netlist), header)

        def instantiate(
            clk: Value | None = None,
            rst: Value | None = None,
            die_link: DieLink | None = None,
            **values: ValueLike,
        ) -> Instance:
            connections = []
            if has_clock:
                connections.append(("i", "clk", ClockSignal() if clk is None else clk))
                connections.append(("i", "rst", ResetSignal() if rst is None else rst))
            for port, value in values.items():
                flow, amaranth_name, signal = ports[port]
                value = Value.cast(value)
                if flow == "i" and len(value) != len(signal):
                    extension = Const(0, Shape(max(1, len(signal)), value.shape().signed))
                    value = (value | extension)[: len(signal)]
                connections.append((flow, amaranth_name, value))
            instance = Instance(module, *connections)
            if memories.ports:
                self.open_modules[-1].connect_instance(instance, memories, die_link)
            return instance

        return instantiate

    def add(
        self,
        name: str,
        component: wiring.Component,
        header: str = "",
        *,
        triplicate: Triplication | None = None,
        clk: Value | None = None,
        rst: Value | None = None,
        die_link: DieLink | None = None,
    ) -> Instance:
        """Add a module, and return an instance that is connected to `component`'s own ports.

        `die_link` carries the ports of its inferred memories, if it is on another die.
        """
        signals = {port: signal for port, (_, _, signal) in _flatten_ports(component).items()}
        return self.define(name, component, header, triplicate=triplicate)(
            clk, rst, die_link, **signals
        )

    def template(self, template: str, name: str, **values: object) -> str:
        """Add the module `core/<template>.v.j2` unless `name` exists, and return its full name.

        Its VHDL is `vhdl/<template>.vhd.j2`, which gets the same `values`.
        """
        module = f"{self.prefix}_{name}"
        if module not in self._templates:
            self._module_names.allocate(module)
            text = render_template(f"core/{template}.v", module=module, **values)
            self._templates[module] = _TemplateModule(template, values, text)
        return module

    def verilog(self) -> dict[str, str]:
        """Return each module's text by its name, after the modules that it instantiates."""
        used = {i.module for module in self.modules.values() for i in module.syntax.instances}
        return {name: t.verilog for name, t in self._templates.items() if name in used} | {
            name: format_verilog_module(name, module.syntax, module.header)
            for name, module in self.modules.items()
        }

    def vhdl(self, read_memory_file: Callable[[str], str]) -> dict[str, str]:
        """Return each design unit's text by its name, in order of analysis.

        An instance with a `FILE` parameter gets an entity of its own, which contains the rows that
        `read_memory_file` returns for that file.
        """
        package = f"{self.prefix}_support"
        units = {package: render_template("vhdl/support.vhd", name=package)}

        def bind_entity(instance: HdlInstance) -> EntityBinding:
            if instance.module not in self._templates:
                return EntityBinding(instance.module, instance.parameters)
            source, generics = self._templates[instance.module], dict(instance.parameters)
            entity, values = instance.module, source.values
            if file_name := str(generics.pop("FILE", "")):
                entity = f"{instance.module}_{Path(file_name).stem}"
                rows = read_memory_file(file_name).split()
                values = values | {"file": file_name, "rows": rows, "width": generics["WIDTH"]}
            if entity not in units:
                template = f"vhdl/{source.template}.vhd"
                units[entity] = render_template(template, name=entity, package=package, **values)
            vector_ports = frozenset(_VECTOR_PORT.findall(source.verilog))
            return EntityBinding(entity, tuple(generics.items()), vector_ports)

        for name, module in self.modules.items():
            units[name] = format_vhdl_entity(
                name, module.syntax, module.header, package, bind_entity
            )
        return units

    def _bind_instance(
        self, netlist: ModuleNetlist, instance: InstanceCell, level: Triplication
    ) -> None:
        """Give an instance of one of this library's modules all of that module's HDL ports."""
        if instance.module == f"{self.prefix}_probe" and level == "all":
            instance.module = self.template("probe", "tmr_probe", triplicated=True)
        if not (module := self.modules.get(instance.module)):
            return
        connected = instance.inputs | instance.outputs
        instance.inputs, instance.outputs = {}, {}
        for amaranth_name, port in zip(module.port_names, module.syntax.ports, strict=True):
            bits = connected.get(amaranth_name) or connected.get(port.name, ())
            if port.direction == "input":
                instance.inputs[port.name] = bits or (0,) * port.width
            else:
                instance.outputs[port.name] = bits + netlist.create_bits(port.width - len(bits))

    def _add_module(self, name: str, netlist: ModuleNetlist, summary: str | None) -> str:
        """Add `netlist` and its submodules. Without `summary`, an identical module is reused."""
        for instance in netlist.instances:
            if instance.submodule:
                stem = re.sub(r"(_[abc]|[_$]?\d+)$", "", instance.name)
                instance.module = self._add_module(f"{name}_{stem}", instance.submodule, None)
                port_names = self.modules[instance.module].port_names
                renamed = dict(zip(instance.submodule.ports, port_names.values(), strict=True))
                instance.inputs = {renamed[port]: b for port, b in instance.inputs.items()}
                instance.outputs = {renamed[port]: b for port, b in instance.outputs.items()}
        syntax, port_names = lower_netlist(netlist, self._get_inner_names)
        if summary is None:
            description = netlist.scope.description
            key = ((description.class_name, description.parameters), syntax)
            if key in self._submodule_names:
                return self._submodule_names[key]
            name = self._submodule_names[key] = self._module_names.allocate(name)
        paths = self._data_paths[name] = DataPaths(netlist, port_names, self._data_paths)
        header = create_header(name, netlist, summary or "", paths)
        self.modules[name] = GeneratedModule(syntax, header, port_names)
        return name

    def _get_inner_names(self, module: str) -> list[str]:
        if module in self._templates:
            declaration = r"^ *(?:\(\*.*?\*\) )?(?:input|output|wire|reg)\b.*?(\w+)(?:[,;\[]| =|$)"
            return re.findall(declaration, self._templates[module].verilog, re.MULTILINE)
        generated = self.modules.get(module)
        return generated.syntax.list_signal_names() if generated else []


def _flatten_ports(component: wiring.Component) -> dict[str, tuple[str, str, Value]]:
    """Return each port's direction (`i` or `o`), Amaranth name and signal, by its HDL name."""
    return {
        "_".join(map(str, path)): (
            "i" if member.flow == wiring.In else "o",
            "__".join(map(str, path)),
            Value.cast(value),
        )
        for path, member, value in component.signature.flatten(component)
    }


def _arrange_ports(netlist: ModuleNetlist, signature_order: list[str]) -> None:
    """Order the ports as clock, reset and the signature's, without a reset that nothing reads."""
    order = ("clk", "rst", *signature_order)
    ports = {name: netlist.ports.pop(name) for name in order if name in netlist.ports}
    if "rst" in ports:
        (reset,) = ports["rst"].bits
        is_read = any(reset in cell.get_input_bits() for cell in netlist.list_cells())
        if not is_read and not any(reset in port.bits for port in netlist.ports.values()):
            del ports["rst"]
    netlist.ports = ports | netlist.ports
