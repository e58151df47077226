"""The full rerun of one fault on the reference, written from the definitions alone."""

from dataclasses import replace

import numpy as np

from hwgen.experiments.campaigns.faults import KINDS
from hwgen.network import reference
from hwgen.network.nodes import StepScale


def corrupt_word(value, bit, kind, bits, signed=True):
    word = int(value) % 2**bits
    if kind == "stuck-at-0":
        word &= ~(1 << bit)
    else:
        word = word ^ 1 << bit if kind == "flip" else word | 1 << bit
    return word - 2**bits if signed and word >= 2 ** (bits - 1) else word


class SingleFault(reference.FaultHook):
    def __init__(self, network, site, fault):
        self.site, self.index, self.step = site, int(fault["index"]), int(fault["step"])
        self.bit, self.kind = int(fault["bit"]), KINDS[fault["kind"]]
        self.faulty_node = node = network.by_name[site.node]
        if site.field is None:
            return
        steps = (network.steps,) if isinstance(node, StepScale) else ()
        shape = site.shape
        if site.target not in ("weight", "zero_point"):
            shape += (1,) * (len(steps) + len(network.types[node.name].shape) - len(shape))
        fields = {}
        for field in ("gain", "offset") if steps else (site.field,):
            values = getattr(node, field)
            values = values.reshape(values.shape + (1,) * (len(shape) - values.ndim))
            fields[field] = np.broadcast_to(values, shape).astype(np.int64, order="C")
        fields[site.field].flat[self.index] = self.corrupt(fields[site.field].flat[self.index])
        self.faulty_node = replace(node, **fields)

    def corrupt(self, value):
        if self.kind in ("dead", "saturated"):
            return self.faulty_node.max_spikes * (self.kind == "saturated")
        signed = self.site.target not in ("leak", "spike")
        return corrupt_word(value, self.bit, self.kind, self.site.bits, signed)

    def is_active(self, name, step):
        return name == self.site.node and self.step in (-1, step)

    def intercept_node(self, node, step):
        return self.faulty_node if self.is_active(node.name, step) else node

    def intercept_membrane(self, name, step, potential):
        return self.force_values("membrane", name, step, potential)

    def intercept_output(self, name, step, values):
        return self.force_values("spike", name, step, values)

    def force_values(self, target, name, step, values):
        if self.site.target != target or not self.is_active(name, step):
            return values
        rows = values.reshape(len(values), -1).copy()
        rows[:, self.index] = [self.corrupt(value) for value in rows[:, self.index]]
        return rows.reshape(values.shape)


def rerun_fault(network, sites, fault, inputs):
    return reference.run(network, inputs, SingleFault(network, sites[fault["site"]], fault))
