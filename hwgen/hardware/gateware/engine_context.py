"""What the stages of one engine share: its module, its pipeline, its tables and its probes."""

from dataclasses import dataclass

from amaranth import Cat, ClockSignal, Const, Instance, Module, Shape, Signal

from hwgen.hardware.gateware.counter import Counter
from hwgen.hardware.gateware.library import Library
from hwgen.hardware.gateware.memory.engine_memories import EngineMemories
from hwgen.hardware.gateware.pipeline import RegisterPipeline, Values, cast, split_word
from hwgen.hardware.gateware.sequences import SequenceFlags
from hwgen.hardware.planner.design import Design
from hwgen.hardware.planner.engine import Engine
from hwgen.hardware.planner.plan import Plan
from hwgen.network.nodes import Node, StepScale


@dataclass(frozen=True)
class EngineContext:
    m: Module
    pipeline: RegisterPipeline
    plan: Plan
    engine: Engine
    library: Library
    memories: EngineMemories
    sequence_flags: SequenceFlags

    @property
    def design(self) -> Design:
        return self.plan.design

    def read_parameter(self, node: Node, field: str) -> Values:
        """Each lane's value of `field`, for the beat that is at the pipeline's current stage."""
        storage = self.design.parameters[node.name][field]
        lanes = self.engine.folding.out_width
        if storage.constant is not None:
            return [Const(storage.constant)] * lanes
        (table,) = (t for t in self.plan.tables if t.node is node and t.field == field)
        enable = self.pipeline.get_early_valid(self.design.read_latency)
        step_count = node.steps if isinstance(node, StepScale) and field != "shift" else 1
        step_rows = table.rows // step_count
        row = Counter(self.m, f"{field}_index", step_rows, enable).value
        if step_count > 1:
            frame_done = Counter(self.m, f"{field}_beat", self.engine.out_beats, enable).wraps
            step = Counter(self.m, f"{field}_step", step_count, frame_done)
            row = row + step.add_scaled(step_rows, range(table.rows))
        word = self.memories.read_table(table, row, enable)
        return split_word(word, Shape(storage.bits, storage.signed)) * (lanes // table.slots)

    def delay_for_tables(self, values: Values) -> Values:
        """`values`, late enough for the next stage to have read its tables."""
        for _ in range(self.design.read_latency):
            (values,) = self.pipeline.step(operand=values)
        return values

    def add_probe(self, node: Node, site: str, values: Values) -> Values:
        """Pass `values` through a probe, which is one stage. The caller steps the pipeline."""
        index, probe = next(
            (index, probe)
            for index, probe in enumerate(self.plan.probes)
            if (probe.node, probe.site) == (node.name, site)
        )
        shape, pitch = Shape(probe.bits, probe.layout.signed), probe.layout.value_bits
        probed = Signal(pitch * len(values), name=f"probe{index}_{site}")
        self.m.submodules[f"probe{index}"] = Instance(
            self.library.template("probe", "probe"),
            p_ID=index,
            p_WIDTH=len(probed),
            i_clk=ClockSignal(),
            i_valid=self.pipeline.valid,
            i_i=Cat(cast(cast(value, shape), Shape(pitch, shape.signed)) for value in values),
            o_o=probed,
        )
        return split_word(probed, shape, pitch)
