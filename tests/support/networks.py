"""Seeded random networks whose neurons fire at useful rates."""

import numpy as np

from hwgen.network import reference
from hwgen.network.graph import Network
from hwgen.network.nodes import (
    INPUT,
    Add,
    Concat,
    Delay,
    Guard,
    Multiply,
    Neuron,
    Pool,
    Remap,
    Scale,
    StepScale,
    Synapse,
    get_integer_range,
)
from hwgen.network.ranges import TensorType

FAULT_KINDS = ("none", "stuck-at", "stuck-values", "stuck-bits")


def draw_inputs(network, count, density=0.3, seed=0):
    rng = np.random.default_rng(seed)
    shape = (count, network.frames, *network.input.shape)
    values = rng.integers(network.input.low, network.input.high + 1, shape)
    return np.where(rng.random(shape) < density, np.where(values == 0, 1, values), 0)


class RandomNetworkBuilder:
    """Adds nodes after the newest one. Unspecified options are drawn from the seed."""

    def __init__(self, seed, shape, *, low=0, high=1, steps=2, constant=False):
        self.rng = np.random.default_rng(seed)
        self.settings = {
            "input": TensorType(shape, low, high),
            "steps": steps,
            "constant_input": constant,
        }
        self.nodes = []
        self.shapes = {INPUT: shape}
        self.newest = INPUT

    def draw_choice(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def build_network(self):
        return Network(**self.settings, nodes=tuple(self.nodes), output=self.newest)

    def add_node(self, node_class, label, out_shape=None, /, **fields):
        name = f"{label}{len(self.nodes)}"
        fields.setdefault("source", self.newest)
        self.nodes.append(node_class(name=name, **fields))
        self.shapes[name] = out_shape or self.shapes[fields["source"]]
        self.newest = name
        return name

    def draw_parameter(self, low, high, spread=None):
        shape = self.shapes[self.newest]
        channels = shape[:1] + (1,) * (len(shape) - 1)
        size = (
            self.draw_choice((), channels, channels, shape) if spread is None else channels * spread
        )
        return self.rng.integers(low, high + 1, size)

    def _get_window_shape(self, channels, kernel, stride, padding):
        axes = zip(self.shapes[self.newest][1:], kernel, stride, padding, strict=True)
        return (channels, *((size + 2 * p - k) // s + 1 for size, k, s, p in axes))

    def add_synapse(
        self, outputs, kernel=None, stride=(1, 1), padding=(0, 0), bits=None, faults=None, groups=1
    ):
        rng, source = self.rng, self.shapes[self.newest]
        bits = bits or self.draw_choice(2, 3, 6, 8, 11, 16)
        low, high = get_integer_range(bits)
        shape = (
            (outputs, source[0] // groups, *kernel) if kernel else (outputs, int(np.prod(source)))
        )
        fields = {"weights": rng.integers(low, high + 1, shape), "weight_bits": bits}
        faults = faults or self.draw_choice(*FAULT_KINDS)
        if faults != "none":
            mask = rng.integers(low, high + 1, shape) if faults == "stuck-bits" else -1
            fields["stuck_mask"] = np.where(rng.random(shape) < 0.3, mask, 0)
            fields["stuck_value"] = rng.integers(low, high + 1, shape)
            if faults == "stuck-at":
                fields["stuck_value"] = rng.choice([-high, high], shape)
        zero_point_limit = high // 8 + 1 if bits > 2 else 0
        fields["zero_point"] = rng.integers(
            -zero_point_limit, zero_point_limit + 1, self.draw_choice((), (outputs,))
        )
        if kernel:
            shape = self._get_window_shape(outputs, kernel, stride, padding)
            return self.add_node(
                Synapse, "conv", shape, **fields, stride=stride, padding=padding, groups=groups
            )
        return self.add_node(Synapse, "dense", (outputs,), **fields)

    def add_scale(self, amplitude):
        """A `Scale` that spreads the newest node's values over about ±`amplitude`."""
        values = self._sample_values()
        ratio = amplitude / max(1.0, values.std())
        shift = int(np.clip(8 - np.log2(ratio), 0, 24))
        gain = int(np.clip(ratio * 2**shift, 1, 2**14))
        centre = int(np.clip(-values.mean() * gain, -(2**29), 2**29))
        spread = min(amplitude << shift, 2**29) // 2
        return self.add_node(
            Scale,
            "scale",
            gain=self.draw_parameter(gain // 2 + 1, gain + 1) * self.draw_choice(1, 1, -1),
            offset=self.draw_parameter(centre - spread, centre + spread),
            shift=shift,
        )

    def _sample_values(self):
        # A loop is still open here, so its delay is left out.
        nodes = {node.name: node for node in self.nodes}
        upstream_names, pending = set(), [self.newest]
        while pending:
            if (name := pending.pop()) in nodes and name not in upstream_names:
                upstream_names.add(name)
                pending += nodes[name].sources
        if not nodes or any(isinstance(nodes[name], Delay) for name in upstream_names):
            return np.array([-30.0, 30.0])
        upstream = tuple(node for node in self.nodes if node.name in upstream_names)
        network = Network(**self.settings, nodes=upstream, output=self.newest)
        return reference.run(network, draw_inputs(network, 8)).astype(float)

    def add_neuron(self, bits=None, scaled=True, **fields):
        bits = bits or self.draw_choice(4, 8, 8, 13, 24)
        high = get_integer_range(bits)[1]
        if scaled:
            self.add_scale(high // self.draw_choice(1, 2))
        decay_shift = self.draw_choice(0, 1, 4, 12)
        random_options = {
            "threshold": self.draw_parameter(-(high // 16), high // 2),
            "decay": self.draw_parameter(2**decay_shift // 2, 2**decay_shift),
            "decay_shift": decay_shift,
            "reset": self.draw_choice("value", "subtract", "none"),
            "reset_value": self.draw_parameter(-(high // 4), high // 4),
            "late_reset": self.draw_choice(False, True),
        }
        return self.add_node(Neuron, "neuron", membrane_bits=bits, **random_options | fields)

    def add_pool(self, kind, kernel, stride, padding=(0, 0)):
        shape = self._get_window_shape(self.shapes[self.newest][0], kernel, stride, padding)
        fields = {"kind": kind, "kernel": kernel, "stride": stride, "padding": padding}
        return self.add_node(Pool, "pool", shape, **fields)

    def add_guard(self):
        amplitude = int(min(np.abs(self._sample_values()).max(), 2**30))
        low, high = self.draw_parameter(-amplitude, 0), self.draw_parameter(0, amplitude)
        return self.add_node(Guard, "guard", low=low, high=high)

    def draw_window(self):
        """A kernel, stride and padding that fit the newest node."""
        _, *sizes = self.shapes[self.newest]
        kernel = tuple(int(self.rng.integers(1, min(size, 3) + 1)) for size in sizes)
        stride = (self.draw_choice(1, 1, 2, 3), self.draw_choice(1, 1, 2))
        return kernel, stride, tuple(int(self.rng.integers(size)) for size in kernel)

    def add_remap(self):
        channels, *sizes = self.shapes[self.newest]
        rows, columns = (self.rng.integers(-1, size, self.rng.integers(1, 7)) for size in sizes)
        shape = (channels, len(rows), len(columns))
        return self.add_node(Remap, "remap", shape, rows=tuple(rows), columns=tuple(columns))

    def add_step_scale(self):
        shape = (self.settings["steps"], *self.draw_parameter(0, 0).shape)
        gain, offset = self.rng.integers(-3, 9, shape), self.rng.integers(-20, 20, shape)
        return self.add_node(
            StepScale, "step_scale", gain=gain, offset=offset, shift=2, gain_bits=5, offset_bits=6
        )

    def add_multi_spike_neuron(self):
        self.add_scale(100)
        max_spikes, threshold = self.draw_choice(2, 3, 5, 255), self.draw_parameter(-1, 40)
        return self.add_neuron(
            9, False, max_spikes=max_spikes, threshold=threshold, late_reset=False
        )

    def add_delay(self):
        return self.add_node(
            Delay, "delay", shape=self.shapes[self.newest], steps=self.draw_choice(1, 2, 5)
        )

    def add_merged_branch(self, node_class):
        """Join the newest node with a layer that is computed from it."""
        fork, (channels, *pixels) = self.newest, self.shapes[self.newest]
        branch_channels = self.draw_choice(1, 3, 4) if node_class is Concat else channels
        self.add_synapse(branch_channels, (1, 1) if pixels else None)
        self.add_neuron(4, emits=self.draw_choice("spikes", "membrane"))
        shape = (channels + branch_channels, *pixels) if node_class is Concat else None
        return self.add_node(node_class, "merge", shape, other=fork)

    def add_grouped_convolution(self):
        channels = self.shapes[self.newest][0]
        groups = self.draw_choice(
            *(count for count in range(1, channels + 1) if channels % count == 0)
        )
        return self.add_synapse(
            groups * self.draw_choice(1, 2, 3), *self.draw_window(), groups=groups
        )

    def add_residual_block(self, **synapse):
        fork, channels = self.newest, self.shapes[self.newest][0]
        image = {"kernel": (3, 3), "padding": (1, 1)} if len(self.shapes[fork]) == 3 else {}
        self.add_synapse(channels + 1, **image, **synapse)
        self.add_neuron()
        self.add_synapse(channels, **image, **synapse)
        self.add_scale(20)
        self.add_node(Add, "add", other=fork)
        self.add_neuron()

    def add_recurrent_layer(self, size):
        self.add_synapse(size)
        forward = self.add_scale(40)
        neuron_name = f"neuron{len(self.nodes) + 4}"
        self.add_node(Delay, "delay", (size,), source=neuron_name, shape=(size,))
        self.add_synapse(size, bits=6)
        self.add_node(Add, "add", other=forward)
        self.add_neuron(bits=8, scaled=False, emits="membrane", reset="none")
        self.add_neuron(bits=8, scaled=False)


def _create_builder(seed, shape, **settings):
    rng = np.random.default_rng([seed, 1])
    low, high = [(0, 1), (0, 1), (0, 3), (0, 15), (-8, 7), (0, 255), (-100, 100)][rng.integers(7)]
    random_options = {"low": low, "high": high, "steps": int(rng.integers(1, 5))}
    return RandomNetworkBuilder(
        seed, shape, **random_options | {"constant": bool(rng.random() < 0.3)} | settings
    )


def _add_readout(builder):
    builder.add_synapse(builder.draw_choice(1, 3, 10))
    builder.draw_choice(lambda: builder.add_scale(100), builder.add_neuron, lambda: None)()
    return builder.build_network()


def create_dense_network(seed, **settings):
    builder = _create_builder(seed, ([1, 7, 33, 100][seed % 4],), **settings)
    for _ in range(builder.draw_choice(1, 2)):
        builder.add_synapse(builder.draw_choice(1, 5, 16, 19))
        if builder.rng.random() < 0.2:
            builder.add_guard()
        builder.add_neuron()
    return _add_readout(builder)


def create_conv_network(seed, **settings):
    builder = _create_builder(
        seed, [(1, 6, 5), (3, 5, 7), (2, 1, 4), (5, 4, 4)][seed % 4], **settings
    )
    for _ in range(builder.draw_choice(1, 2)):
        builder.add_synapse(builder.draw_choice(1, 3, 4, 6), *builder.draw_window())
        pool_first = builder.draw_choice(False, False, True)
        if pool_first:
            builder.add_pool(builder.draw_choice("max", "sum"), *builder.draw_window())
        builder.add_neuron()
        if not pool_first and builder.draw_choice(False, True):
            builder.add_pool(builder.draw_choice("max", "sum"), *builder.draw_window())
    return _add_readout(builder)


def create_residual_network(seed, **settings):
    builder = _create_builder(seed, [(2, 6, 4), (9,), (3, 3, 3)][seed % 3], **settings)
    if builder.draw_choice(False, True):
        builder.add_synapse(3, **({"kernel": (1, 1)} if seed % 3 != 1 else {}))
        builder.add_neuron()
    builder.add_residual_block()
    return _add_readout(builder)


def create_recurrent_network(seed, **settings):
    builder = _create_builder(seed, (12,), **{"steps": 5} | settings)
    builder.add_recurrent_layer(builder.draw_choice(1, 6, 17))
    return _add_readout(builder)


def create_imported_network(seed, **settings):
    """The nodes that only imported networks have. Six consecutive seeds cover each twice."""
    builder = _create_builder(seed, [(4, 3, 4), (6, 2, 3), (5,)][seed // 6 % 3], **settings)
    is_image = len(builder.shapes[INPUT]) == 3
    features = [
        builder.add_remap if is_image else builder.add_delay,
        lambda: builder.add_merged_branch(Concat),
        builder.add_delay,
        lambda: builder.add_merged_branch(Multiply),
        builder.add_step_scale,
        builder.add_multi_spike_neuron,
    ]
    features[seed % 6]()
    builder.add_grouped_convolution() if is_image else builder.add_synapse(4)
    builder.add_neuron()
    features[(seed + 1) % 6]()
    return _add_readout(builder)


FAMILIES = (
    create_dense_network,
    create_conv_network,
    create_residual_network,
    create_recurrent_network,
)


def create_spiking_mlp(*sizes, seed=0, faults="stuck-at", steps=2):
    """Spike input, 6-bit weights, 8-bit LIF neurons, currents out."""
    builder = RandomNetworkBuilder(seed, sizes[:1], steps=steps)
    defaults = {
        "decay": 1,
        "decay_shift": 1,
        "reset": "value",
        "reset_value": 0,
        "late_reset": False,
    }
    for size in sizes[1:-1]:
        builder.add_synapse(size, bits=6, faults=faults)
        builder.add_neuron(bits=8, threshold=32, **defaults)
    builder.add_synapse(sizes[-1], bits=6, faults=faults)
    builder.add_scale(60)
    return builder.build_network()


def wrap_as_model(network):
    """A model whose samples are the network's integer frames."""
    from hwgen.network.activity import measure_activity
    from hwgen.network.model import Model
    from hwgen_host.pipeline import Pipeline

    input_type = network.input
    pipeline = Pipeline.for_integer_frames(
        input_type.shape, network.frames, input_type.low, input_type.high
    )
    return Model(
        network, pipeline, measure_activity(network, draw_inputs(network, 16)).compute_densities()
    )
