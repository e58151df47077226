"""Injecting one of the fast path's faults into a simulated design."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np

from hwgen.builds.sites import Part, locate_stored_bits
from hwgen.experiments.campaigns.faults import (
    BIT_KINDS,
    PERMANENT,
    compute_masks,
    compute_words,
)
from hwgen.experiments.campaigns.sites import OVERHEAD_TARGETS, FaultSite
from hwgen.hardware.planner.plan import Plan
from hwgen.network.graph import Network
from hwgen.network.nodes import INPUT, Delay, Neuron
from hwgen_sim.upsets import UpsetSimulator


def count_steps_ahead(network: Network) -> dict[str, int]:
    """How many steps each node can run before its input arrives: a delay's first need none."""
    ahead, previous = {INPUT: 0} | dict.fromkeys(network.by_name, network.steps), None
    while ahead != previous:
        previous = dict(ahead)
        for node in network.nodes:
            delay = node.steps if isinstance(node, Delay) else 0
            ahead[node.name] = min(min(map(ahead.__getitem__, node.sources)) + delay, network.steps)
    return ahead


class RtlInjector:
    """Stored values change in the memories' cells, and membranes and spikes at the probes."""

    def __init__(self, simulator: UpsetSimulator, plan: Plan) -> None:
        self.simulator, self._plan, self._wire = simulator, plan, simulator.manifest.wire
        self._network = plan.design.network
        self._steps_ahead = count_steps_ahead(self._network)

    def can_time_site(self, site: FaultSite) -> bool:
        """Whether a fault in a word of `site` can be limited to one step from outside the core.

        A layer that only a delay feeds runs ahead of the input until its queue is full. An image
        may then stop half-way, and after two delays two steps run at once.
        """
        ahead, is_flat = (
            self._steps_ahead[site.node],
            len(self._network.types[site.node].shape) == 1,
        )
        engines = self.simulator.manifest.engines
        shares_reads = any(site.node in e.nodes and e.folding.steps > 1 for e in engines)
        return not shares_reads and (ahead == 0 or (ahead == 1 and is_flat))

    def run_fault(self, site: FaultSite, fault: np.ndarray, records: np.ndarray) -> np.ndarray:
        """The outputs under a list of one fault, which stays in the core afterwards."""
        self.simulator.restore_loaded_state()
        if site.read_words is None:
            self._force_probe(site, fault)
        else:
            self._create_toggle(site, fault)()
        return self.run_samples(records)

    def run_samples(self, records: np.ndarray) -> np.ndarray:
        return self._wire.unpack(
            self.simulator.exchange(records.reshape(-1, self._wire.sample_bytes))
        )

    def list_transient_outputs(
        self, site: FaultSite, fault: np.ndarray, records: np.ndarray
    ) -> list[np.ndarray]:
        """The outputs for each frame during which the faulty step can read a stored word.

        After a delay a word is read one frame early, or on time if its layer had to wait.
        """
        toggle, step = self._create_toggle(site, fault), int(fault["step"][0])
        return [
            self._wire.unpack(np.concatenate([self._run_frames(r, frame, toggle) for r in records]))
            for frame in range(step - self._steps_ahead[site.node], step + 1)
        ]

    def _run_frames(self, record: np.ndarray, frame: int, toggle: Callable[[], None]) -> np.ndarray:
        """One sample, with the fault present only while the core works on `frame`."""
        simulator, frames = self.simulator, record.reshape(self._wire.frames, -1)
        simulator.restore_loaded_state()
        if frame < 0:
            toggle()
            simulator.reset()
        else:
            simulator.send(frames[:frame])
            simulator.settle()
            toggle()
            simulator.send(frames[frame])
        simulator.settle()
        toggle()
        simulator.send(frames[max(frame + 1, 0) :])
        return simulator.receive(1)

    def _create_toggle(self, site: FaultSite, fault: np.ndarray) -> Callable[[], None]:
        """A function that inverts the fault's cell, unless it is stuck at the value it holds."""
        part = cast(Part, site.target if site.target in OVERHEAD_TARGETS else "value")
        location = locate_stored_bits(
            self._plan, site.node, str(site.field), part, fault["index"], fault["bit"]
        )
        bank, row, bit = (int(column[0]) for column in location)
        if np.array_equal(*compute_words(site, fault)):
            return lambda: None
        return lambda: self.simulator.flip_bank_bit(bank, row, bit)

    def _force_probe(self, site: FaultSite, fault: np.ndarray) -> None:
        probes = [
            (probe.node, probe.site == "membrane") for probe in self.simulator.manifest.probes
        ]
        keep_mask, flip_mask = (mask[0] for mask in compute_masks(site, fault))
        node = self._network.by_name[site.node]
        if isinstance(node, Neuron) and fault["kind"][0] >= len(BIT_KINDS) and flip_mask:
            flip_mask = node.max_spikes
        shape = (self._network.steps, math.prod(site.shape))
        keep, flip = np.full(shape, -1), np.zeros(shape, np.int64)
        position = (
            slice(None) if fault["step"][0] == PERMANENT else fault["step"][0],
            fault["index"][0],
        )
        keep[position], flip[position] = keep_mask, flip_mask
        probe = probes.index((site.node, site.target == "membrane"))
        self.simulator.force(probe, keep.reshape(-1, *site.shape), flip.reshape(-1, *site.shape))
