"""Choosing the modules that are synthesised separately, once for all of their instances."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from hwgen_sim.sources import VerilogInstance, VerilogModule, count_instances

Modules = Mapping[str, VerilogModule]

# A Yosys run has a fixed cost of several seconds, so it must save this much Verilog, or banks.
_MIN_SAVED_CHARACTERS = 30_000
_MIN_EQUAL_BANKS = 4
_LARGE_BANK_BITS = 1 << 17
# Boundaries prevent some optimisation, so a repeated module up to this size is kept in one piece.
_MAX_UNSPLIT_CHARACTERS = 300_000


def list_used_modules(top: str, modules: Modules, black_boxes: Collection[str]) -> list[str]:
    """Return `top` and the modules below it, without descending into `black_boxes`."""
    names = [top]
    for name in names:
        if name == top or name not in black_boxes:
            children = {instance.module for instance in modules[name].instances}
            names += sorted(children & modules.keys() - set(names))
    return names


def list_memory_files(module: VerilogModule) -> list[str]:
    return re.findall(r'\bFILE(?:\(| = )"([\w.]+)"', module.text)


def find_repeated_modules(parent: str, modules: Modules) -> set[str]:
    """Return the outermost modules below `parent` that repeat enough to synthesise separately."""
    counts, repeated = count_instances(modules, parent), set()
    pending = [parent]
    while pending:
        instances = modules[pending.pop()].instances
        for name in {i.module for i in instances if not i.parameters} & modules.keys():
            size = sum(len(modules[m].text) * n for m, n in count_instances(modules, name).items())
            if (counts[name] - 1) * size < _MIN_SAVED_CHARACTERS:
                pending.append(name)
                continue
            repeated.add(name)
            if size > _MAX_UNSPLIT_CHARACTERS:
                repeated |= find_repeated_modules(name, modules)
    return repeated


def schedule_rounds(names: Collection[str], modules: Modules) -> list[list[str]]:
    """Group `names` so that each module comes after those of them that it contains."""
    remaining = {name: set(count_instances(modules, name)) - {name} for name in sorted(names)}
    rounds = []
    while remaining:
        rounds.append([name for name, below in remaining.items() if below.isdisjoint(remaining)])
        remaining = {name: below for name, below in remaining.items() if name not in rounds[-1]}
    return rounds


def share_memory_banks(top: str, modules: Modules) -> tuple[Modules, list[str]]:
    """Replace the banks of each common shape with the first of them, as a module of its own.

    Reading every weight would take most of Yosys's time, and banks of one shape have equal cost.
    Returns the changed design and the new modules' names.
    """

    def get_shape(instance: VerilogInstance) -> tuple[object, ...]:
        parameters = {name: value for name, value in instance.parameters.items() if name != "FILE"}
        ports = tuple(modules[instance.module].inputs)
        return ports, "FILE" in instance.parameters, *sorted(parameters.items())

    module_counts, bank_counts = count_instances(modules, top), Counter[object]()
    banks = defaultdict(list)
    for name, count in module_counts.items():
        for instance in modules[name].instances:
            if instance.parameters.keys() >= {"ROWS", "WIDTH"} and instance.module in modules:
                banks[get_shape(instance)].append((name, instance))
                bank_counts[get_shape(instance)] += count
    shared: dict[str, VerilogModule] = {}
    replacements = defaultdict(list)
    for shape, members in banks.items():
        first = members[0][1]
        has_block_rom = "FILE" in first.parameters and first.parameters.get("STYLE") == '"block"'
        bit_count = first.get_integer("ROWS") * first.get_integer("WIDTH")
        if bank_counts[shape] >= _MIN_EQUAL_BANKS or (
            has_block_rom and bit_count >= _LARGE_BANK_BITS
        ):
            module = _bind_parameters(modules[first.module], first)
            module = _replace_contents(module) if has_block_rom else module
            # The name depends only on the text, so that other designs find it in the cache.
            text = module.text.replace(f"module {module.name}", "module @", 1)
            shared_name = f"bank_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
            text = text.replace("module @", f"module {shared_name}", 1)
            shared[shared_name] = VerilogModule(shared_name, text)
            for parent, instance in members:
                replacements[parent].append((instance.header_span, shared_name))
    changed = {}
    for parent, spans in replacements.items():
        text = modules[parent].text
        for (start, end), shared_name in sorted(spans, reverse=True):
            text = f"{text[:start]}{shared_name} {text[end:]}"
        changed[parent] = VerilogModule(parent, text)
    return {**modules, **changed, **shared}, list(shared)


def _bind_parameters(module: VerilogModule, instance: VerilogInstance) -> VerilogModule:
    """Return a copy of `module` whose parameters default to the values of `instance`."""
    text = re.sub(
        r"\b(parameter (?:integer )?(\w+) = )([^,;\n]+)",
        lambda match: match[1] + instance.parameters.get(match[2], match[3]),
        module.text,
    )
    return VerilogModule(module.name, text)


def _replace_contents(module: VerilogModule) -> VerilogModule:
    """Initialise only a row of zeros and a row of ones, which leaves no column constant.

    The number of block RAMs does not depend on their contents, but Yosys's run time does.
    """
    two_rows = "begin rows[0] = {WIDTH{1'b0}}; rows[1] = {WIDTH{1'b1}}; end"
    contents = r"\$readmemh\(FILE, rows\);|(?: *rows\[\d+\] = \d+'h\w+;\n)+"
    text, count = re.subn(contents, two_rows, module.text)
    text = re.sub(r'\bFILE = "[^"]*"', 'FILE = ""', text)
    return VerilogModule(module.name, text) if count else module
