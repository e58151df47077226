"""Printing a module as a VHDL-2008 entity and its architecture."""

from collections.abc import Callable
from typing import NamedTuple

from hwgen.hardware.hdl.layout import indent_lines, join_sections, separate_items, wrap_lines
from hwgen.hardware.hdl.names import NameScope
from hwgen.hardware.hdl.netlist import ParameterValue, SizedInteger
from hwgen.hardware.hdl.syntax import (
    AttributeList,
    HdlAssignment,
    HdlExpression,
    HdlInstance,
    HdlMemory,
    HdlModule,
    HdlProcess,
    HdlSignal,
    HdlStatement,
)
from hwgen.hardware.hdl.vhdl_expressions import (
    create_vhdl_literal,
    format_vhdl_assignment,
    format_vhdl_type,
    translate_expression,
)


class EntityBinding(NamedTuple):
    """The entity of one instance. `vector_ports` are vectors even at a width of one bit."""

    entity: str
    generics: tuple[tuple[str, ParameterValue], ...] = ()
    vector_ports: frozenset[str] = frozenset()


def format_vhdl_entity(
    name: str,
    module: HdlModule,
    header: list[str],
    package: str,
    bind_entity: Callable[[HdlInstance], EntityBinding],
) -> str:
    names = NameScope()
    for used_name in (*module.list_signal_names(), *(i.name for i in module.instances)):
        names.allocate(used_name)
    declarations = [f"signal {_format_signal(signal)};" for signal in module.signals]
    declarations += [line for memory in module.memories for line in _format_memory(memory, names)]
    assignments = [
        format_vhdl_assignment(HdlExpression("signal", s.width, name=s.name), s.value)
        for s in module.signals
        if s.value
    ]
    assignments += [format_vhdl_assignment(*assignment) for assignment in module.assignments]
    instances = [
        _format_instance(instance, bind_entity(instance), names, declarations, assignments)
        for instance in module.instances
    ]
    lines = [
        "library ieee;",
        "use ieee.std_logic_1164.all;",
        "use ieee.numeric_std.all;",
        f"use work.{package}.all;",
        "",
        f"entity {name} is",
        "  port (",
        *indent_lines(indent_lines(separate_items(list(map(_format_signal, module.ports)), ";"))),
        "  );",
        "end entity;",
        "",
        f"architecture rtl of {name} is",
        *indent_lines([*declarations, *_format_attributes(module)]),
        "begin",
        *indent_lines(
            join_sections(assignments, *map(_format_process, module.processes), *instances)
        ),
        "end architecture;",
    ]
    return "".join(f"--! {line}".rstrip() + "\n" for line in header) + wrap_lines(lines)


def _format_signal(signal: HdlSignal) -> str:
    """Wires start at zero too, which keeps `numeric_std` from warning of metavalues."""
    mode = {"input": "in ", "output": "out ", None: ""}[signal.direction]
    text = f"{signal.name} : {mode}{format_vhdl_type(signal.width)}"
    initial_value = create_vhdl_literal(signal.initial_value or 0, signal.width).text
    return text if signal.direction == "input" else f"{text} := {initial_value}"


def _format_memory(memory: HdlMemory, names: NameScope) -> list[str]:
    rows = [
        f"{row} => {create_vhdl_literal(value, memory.width).text}"
        for row, value in enumerate(memory.initial_rows)
        if value
    ]
    rows.append(f"others => {create_vhdl_literal(0, memory.width).text}")
    # GHDL's synthesis fails on a memory of one row.
    last_row, row_type = max(len(memory.initial_rows), 2) - 1, format_vhdl_type(memory.width)
    array_type = names.allocate(f"{memory.name}_type")
    return [
        f"type {array_type} is array (0 to {last_row}) of {row_type};",
        f"signal {memory.name} : {array_type} := ({', '.join(rows)});",
    ]


def _format_attributes(module: HdlModule) -> list[str]:
    targets: list[tuple[str, AttributeList]] = [
        *((f"{s.name} : signal", s.attributes) for s in module.signals),
        *((f"{memory.name} : signal", memory.attributes) for memory in module.memories),
        *((f"{instance.name} : label", instance.attributes) for instance in module.instances),
    ]
    if module.keep_hierarchy:
        targets.append(("rtl : architecture", (("keep_hierarchy", "yes"), ("dont_touch", "true"))))
    attribute_names = dict.fromkeys(name for _, attributes in targets for name, _ in attributes)
    return [
        *(f"attribute {name} : string;" for name in attribute_names),
        *(
            f"attribute {name} of {target} is {_format_generic(str(value))};"
            for target, attributes in targets
            for name, value in attributes
        ),
    ]


def _format_process(process: HdlProcess) -> list[str]:
    clock = translate_expression(process.clock).text
    if process.asynchronous_reset is not None:
        raise NotImplementedError("the VHDL writer does not support asynchronous resets")
    body = [f"if rising_edge({clock}) then", *_format_block(process.body), "end if;"]
    title = [f"--! {process.title}"] if process.title else []
    return [*title, f"process ({clock})", "begin", *indent_lines(body), "end process;"]


def _format_block(statements: tuple[HdlStatement, ...]) -> list[str]:
    lines = []
    for statement in statements:
        if isinstance(statement, HdlAssignment):
            lines.append(format_vhdl_assignment(*statement))
            continue
        if subject := statement.find_case_subject():
            lines.append(f"case {subject.name} is")
            for condition, body in statement.branches:
                choice = translate_expression(condition.operands[1]).text
                lines += indent_lines([f"when {choice} =>", *_format_block(body)])
            lines += indent_lines(["when others =>", *_format_block(statement.otherwise)])
            lines.append("end case;")
            continue
        for index, (condition, body) in enumerate(statement.branches):
            keyword = "elsif" if index else "if"
            lines += [f"{keyword} {translate_expression(condition).as_condition()} then"]
            lines += _format_block(body)
        if statement.otherwise:
            lines += ["else", *_format_block(statement.otherwise)]
        lines.append("end if;")
    return indent_lines(lines)


def _format_instance(
    instance: HdlInstance,
    binding: EntityBinding,
    names: NameScope,
    declarations: list[str],
    assignments: list[str],
) -> list[str]:
    """An input that is an expression gets a signal, since not every tool maps a port to one."""
    associations = []
    for port, _, value in instance.connections:
        actual = translate_expression(value).text
        if value.operator not in ("signal", "slice", "constant"):
            actual = names.allocate(f"{instance.name}_{port}")
            declarations.append(f"signal {_format_signal(HdlSignal(actual, value.width))};")
            target = HdlExpression("signal", value.width, name=actual)
            assignments.append(format_vhdl_assignment(target, value))
        is_element = value.width == 1 and port in binding.vector_ports
        associations.append(f"{port}{'(0)' if is_element else ''} => {actual}")
    generics = ", ".join(f"{name} => {_format_generic(value)}" for name, value in binding.generics)
    return [
        f"{instance.name} : entity work.{binding.entity}",
        *([f"  generic map ({generics})"] if generics else []),
        "  port map (",
        *indent_lines(indent_lines(separate_items(associations, ","))),
        "  );",
    ]


def _format_generic(value: ParameterValue) -> str:
    if isinstance(value, SizedInteger):
        return create_vhdl_literal(*value, is_vector=True).text
    return '"{}"'.format(value.replace('"', '""')) if isinstance(value, str) else str(value)
