"""The structure of a build's Verilog: its modules' ports, instances and state elements.

This reads the Verilog that hwgen generates, in every released form, and not Verilog in general.
"""

import ast
import functools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
_MODULE = re.compile(r"^module (\w+)", re.MULTILINE)
_NAME = r"(\\\S+|\w+)"
_INSTANCE = re.compile(
    rf"^ +(\w+) (?:#\(((?:\s*\.\w+\([^()]*\),?)*)\s*\)\s+)?{_NAME}\s+\(\s*\.", re.MULTILINE
)
_OVERRIDE = re.compile(r"\.(\w+)\(([^()]*)\)")
_PARAMETER = re.compile(r"\b(?:parameter|localparam)(?: integer)? (\w+) = ([^,;\n]+)")
_INPUT = re.compile(r"^ +input (?:wire )?(?:\[[^\]]*\] )?(\w+)", re.MULTILINE)
_REGISTER = re.compile(rf"\breg (?:signed )?(?:\[([^\]]+):0\] )?{_NAME} *(?:\[(.+?):(.+?)\])?")
_CLOCKED_TARGET = re.compile(rf"{_NAME} *(?:\[[^;=]*?\])? <=")
_RESET_BRANCH = re.compile(
    r"^  (?:\(\* keep \*\) )?always @\(.*\) begin\n    if \(.*rst\b.*\) "
    r"(begin\n(?:      .*\n)+|.*;\n)",
    re.MULTILINE,
)
# Version 1 computes a register's next value in a combinational block, whose last `if` is the reset.
_VERSION1_RESET = re.compile(rf"if \(rst\) begin\n +{_NAME} +=")
_VERSION1_FLIP_FLOP = re.compile(rf"{_NAME} +<= {_NAME} *;")
_SIZED_DECIMAL = re.compile(r"\d+'s?d(\d+)")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}

_INLINE_ROWS = re.compile(r"initial begin\n((?: *rows\[\d+\] = \d+'h[0-9a-f]+;\n)+)\s*end\n")
_INLINE_ROW = re.compile(r"rows\[(\d+)\] = \d+'h([0-9a-f]+);")
_READ_ROWS = """string directory;
    initial begin
        if (!$value$plusargs("hwgen_rows=%s", directory)) $stop;
        $readmemh({{directory, "/{name}"}}, rows);
    end
"""
# Below this much text, with its submodules, a repeated module simulates faster when inlined.
_MIN_SHARED_CHARACTERS = 4000


@dataclass(frozen=True)
class VerilogInstance:
    module: str
    name: str
    parameters: dict[str, str]  # as written, strings with their quotes
    header_span: tuple[int, int]  # of the module name and parameters, in the parent's `text`

    def get_integer(self, parameter: str) -> int:
        return _evaluate(self.parameters[parameter], {})


@dataclass(frozen=True)
class VerilogModule:
    """`text` has no comments, and starts with the directives and attributes before the module."""

    name: str
    text: str

    @functools.cached_property
    def instances(self) -> list[VerilogInstance]:
        return [
            VerilogInstance(
                match[1],
                match[3].removeprefix("\\"),
                dict(_OVERRIDE.findall(match[2] or "")),
                (match.start(1), match.start(3)),
            )
            for match in _INSTANCE.finditer(self.text)
        ]

    @property
    def inputs(self) -> list[str]:
        return _INPUT.findall(self.text)

    @functools.cached_property
    def clocked_targets(self) -> set[str]:
        return {name.removeprefix("\\") for name in _CLOCKED_TARGET.findall(self.text)}

    @functools.cached_property
    def registers(self) -> dict[str, tuple[str, str, str]]:
        """The most significant bit's index and the two row bounds of each, as written."""
        return {
            name.removeprefix("\\"): (high or "0", first_row, last_row)
            for high, name, first_row, last_row in _REGISTER.findall(self.text)
            if name.removeprefix("\\") in self.clocked_targets or first_row
        }

    @functools.cached_property
    def reset_registers(self) -> set[str]:
        names = set(_CLOCKED_TARGET.findall("".join(_RESET_BRANCH.findall(self.text))))
        next_values = set(_VERSION1_RESET.findall(self.text))
        names |= {q for q, d in _VERSION1_FLIP_FLOP.findall(self.text) if d in next_values}
        return {name.removeprefix("\\") for name in names}


@dataclass(frozen=True)
class StateElement:
    """A register or, if it has a `depth`, a memory. `path` names the instances below the top."""

    path: tuple[str, ...]
    module: str
    name: str
    width: int
    depth: int | None
    has_reset: bool
    is_written: bool  # False for a read-only memory


def parse_modules(texts: Sequence[str]) -> dict[str, VerilogModule]:
    return {
        match[1]: VerilogModule(match[1], f"{part}\nendmodule\n")
        for text in texts
        for part in _COMMENT.sub("", text).split("\nendmodule")[:-1]
        if (match := _MODULE.search(part))
    }


def read_modules(paths: Sequence[Path]) -> dict[str, VerilogModule]:
    return parse_modules([path.read_text(errors="replace") for path in paths])


def count_instances(modules: Mapping[str, VerilogModule], top: str) -> Counter[str]:
    """Return how often each module occurs under `top`, which counts once."""

    @functools.cache
    def count_below(name: str) -> Counter[str]:
        counts = Counter({name: 1})
        for child, count in Counter(i.module for i in modules[name].instances).items():
            if child in modules:
                counts.update({key: count * n for key, n in count_below(child).items()})
        return counts

    return count_below(top) if top in modules else Counter()


def list_state_elements(paths: Sequence[Path], top: str) -> list[StateElement]:
    """Return every register and memory under `top`, once per instance."""
    modules = read_modules(paths)

    def visit(
        module: VerilogModule, path: tuple[str, ...], overrides: dict[str, str]
    ) -> Iterator[StateElement]:
        parameters = dict(_PARAMETER.findall(module.text)) | overrides
        for name, (high, *rows) in module.registers.items():
            depth = None
            if rows[0]:
                depth = abs(_evaluate(rows[1], parameters) - _evaluate(rows[0], parameters)) + 1
            width, has_reset = _evaluate(high, parameters) + 1, name in module.reset_registers
            is_written = name in module.clocked_targets
            yield StateElement(path, module.name, name, width, depth, has_reset, is_written)
        for instance in module.instances:
            if child := modules.get(instance.module):
                yield from visit(child, (*path, instance.name), instance.parameters)

    return list(visit(modules[top], (), {}))


def _evaluate(expression: str, parameters: Mapping[str, str]) -> int:
    def evaluate_node(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return _evaluate(parameters[name], parameters)
            case ast.BinOp(left, symbol, right) if type(symbol) in _ARITHMETIC:
                return int(_ARITHMETIC[type(symbol)](evaluate_node(left), evaluate_node(right)))
        raise ValueError(f"unsupported constant expression {expression!r}")

    if expression.isdecimal():
        return int(expression)
    return evaluate_node(ast.parse(_SIZED_DECIMAL.sub(r"\1", expression.strip()), mode="eval").body)


def extract_inline_rows(source: Path, directory: Path) -> Path:
    """Return `source`, or a copy in `directory` that reads its ROM rows from a file beside it.

    Each row written in the Verilog becomes several C++ statements: 80 MB of them for VGG-7. The
    copy needs the plusarg `+hwgen_rows=<directory>`.
    """
    text = source.read_text(errors="replace")
    if not (match := _INLINE_ROWS.search(text)):
        return source
    name = f"{source.stem}.mem"
    rows = _INLINE_ROW.findall(match[1])
    (directory / name).write_text("".join(f"@{int(row):x} {digits}\n" for row, digits in rows))
    reader = _READ_ROWS.format(name=name)
    (directory / source.name).write_text(text[: match.start()] + reader + text[match.end() :])
    return directory / source.name


def create_verilator_rules(
    modules: Mapping[str, VerilogModule], top: str, *, writable_state: bool
) -> str:
    """Return a control file under which a large, repeated module's instances share their code.

    Verilator otherwise substitutes each instance's connections into a copy of the code.
    `writable_state` makes every register and memory accessible through `VerilatedScope`.
    """
    rules = ["`verilator_config"]

    def visit(name: str, visited: set[str]) -> None:
        for child, count in Counter(i.module for i in modules[name].instances).items():
            if child not in modules or child in visited:
                continue
            visited.add(child)
            size = sum(len(modules[m].text) * n for m, n in count_instances(modules, child).items())
            is_template = any(i.parameters for i in modules[name].instances if i.module == child)
            if count > 1 and size >= _MIN_SHARED_CHARACTERS and not is_template:
                ports = (port for port in modules[child].inputs if port != "clk")
                rules.extend(f'public_flat_rd -module "{child}" -var "{port}"' for port in ports)
                rules.append(f'no_inline -module "{child}"')
            visit(child, visited)

    if top in modules:
        visit(top, set())
    if writable_state:
        rules += [
            f'public_flat_rw -module "{module.name}" -var "{name}"'
            for module in modules.values()
            for name in module.registers
        ]
    return "\n".join(rules) + "\n"
