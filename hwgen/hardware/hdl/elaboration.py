"""Elaboration of a component to RTLIL, with the facts about its hierarchy that RTLIL omits."""

import inspect
from dataclasses import dataclass, field
from typing import Protocol

from amaranth import Elaboratable, Instance, Module, Signal, Value
from amaranth.back import rtlil
from amaranth.hdl import Fragment
from amaranth.lib import cdc, fifo, wiring

from hwgen.hardware.hdl.netlist import BlockDescription

# Amaranth's own docstrings are reference pages, too long for a header.
_LIBRARY_BLOCKS: dict[type, tuple[str, int | None]] = {
    fifo.SyncFIFOBuffered: ("A FIFO with a registered output.", 2),
    fifo.SyncFIFO: ("A FIFO with a combinational read port.", 1),
    fifo.AsyncFIFO: ("A FIFO between two clock domains, with Gray-coded pointers.", None),
    cdc.FFSynchronizer: ("A flip-flop synchroniser into the output's clock domain.", None),
    cdc.AsyncFFSynchronizer: ("Asserts asynchronously and deasserts synchronously.", None),
}


@dataclass
class FragmentInfo:
    """`description` is None for a bare `Module` or private helper, which its parent absorbs."""

    description: BlockDescription | None
    children: dict[str, "FragmentInfo"] = field(default_factory=dict)
    output_ports: frozenset[str] = frozenset()  # of an `Instance`


class ModulePlatform(Protocol):
    """An Amaranth platform that may add logic and `ports` to the module that it implements."""

    ports: dict[str, tuple[wiring.Member, Signal]]

    def complete_module(self, fragment: Fragment) -> None: ...


class _ElaboratedComponent(Elaboratable):
    """Presents a component's signature and ports with the fragment that it has already produced."""

    def __init__(
        self, component: wiring.Component, fragment: Fragment, platform: ModulePlatform
    ) -> None:
        members, self._fragment = dict(component.signature.members), fragment
        for name in members:
            setattr(self, name, getattr(component, name))
        for name, (member, signal) in platform.ports.items():
            members[name] = member
            setattr(self, name, signal)
        self.signature = wiring.Signature(members)

    def elaborate(self, platform: None) -> Fragment:
        return self._fragment


def elaborate_component(
    component: wiring.Component, module: str, platform: ModulePlatform
) -> tuple[str, FragmentInfo]:
    """Return the RTLIL of `component`, whose top module is named `module`, and its hierarchy."""
    fragment = Fragment.get(component, platform)
    platform.complete_module(fragment)
    info = _describe_fragment(fragment)
    info.description = _describe_block(component)
    text = rtlil.convert(
        _ElaboratedComponent(component, fragment, platform), name=module, emit_src=False
    )
    return text, info


def _describe_fragment(fragment: Fragment) -> FragmentInfo:
    if isinstance(fragment, Instance):
        outputs = frozenset(name for name, (_, flow) in fragment.ports.items() if flow == "o")
        return FragmentInfo(None, output_ports=outputs)
    # Wrappers such as `ResetInserter` come from `amaranth.hdl`, as `Module` does.
    blocks = [
        origin
        for origin in fragment.origins or ()
        if not type(origin).__module__.startswith(Module.__module__.rpartition(".")[0])
        and (isinstance(origin, wiring.Component) or not type(origin).__name__.startswith("_"))
    ]
    children = {
        name or f"U${index}": _describe_fragment(child)
        for index, (child, name, _) in enumerate(fragment.subfragments)
    }
    return FragmentInfo(_describe_block(blocks[0]) if blocks else None, children)


def _describe_block(block: Elaboratable) -> BlockDescription:
    latency = getattr(block, "latency", None)
    purpose, latency = _LIBRARY_BLOCKS.get(type(block)) or (
        inspect.cleandoc(type(block).__doc__ or ""),
        latency if isinstance(latency, int) else None,
    )
    if isinstance(block, wiring.Component):
        members = sorted(block.signature.flatten(block), key=lambda m: m[1].flow != wiring.In)
        signals = [Value.cast(value) for _, _, value in members]
    else:
        signals = list(vars(block).values())
    interface = tuple(signal.name for signal in signals if isinstance(signal, Signal))
    parameters = tuple(
        (name, value)
        for name, value in vars(block).items()
        if type(value) is int and not name.startswith("_") and name != "latency"
    )
    return BlockDescription(type(block).__name__, purpose, latency, interface, parameters)
