"""Assigning hidden channels to the memory rows and columns whose stuck weights suit them best."""

from dataclasses import replace

import lap
import numpy as np

from hwgen.network.graph import Network
from hwgen.network.moments import InputMoments, permute_moments
from hwgen.network.nodes import Neuron, Node, Pool, Scale, Synapse

# The assignment takes cubic time, and a larger layer gains little from it.
_MAX_CHANNELS = 2048


def assign_channels(
    target: Network, faulty: Network, statistics: dict[str, np.ndarray]
) -> tuple[Network, dict[str, np.ndarray]]:
    """`target` and its `statistics` with channels permuted for the stuck weights of `faulty`.

    The permuted network computes the same outputs.
    """
    nodes, statistics = dict(target.by_name), dict(statistics)
    paths = [path for node in target.synapses if (path := _find_channel_path(target, node))]
    # From the output backwards, so that the rows of each consumer are already in their order.
    for path in reversed(paths):
        producer, consumer = nodes[path[0]], nodes[path[-1]]
        assert isinstance(producer, Synapse) and isinstance(consumer, Synapse)
        channel_count = len(producer.weights)
        cost = _compute_cost(consumer, faulty, statistics, channel_count)
        cost += _compute_cost(producer, faulty, statistics, None)
        if not cost.any():
            continue
        order = lap.lapjv(cost.astype(np.float64))[1].astype(np.intp)
        for name in path[:-1]:
            nodes[name] = _permute_outputs(nodes[name], order)
        weights = consumer.read_weights.reshape(len(consumer.weights), channel_count, -1)
        nodes[consumer.name] = _replace_weights(consumer, weights[:, order])
        statistics |= permute_moments(statistics, consumer.name, order)
    return target.with_nodes(*nodes.values()), statistics


def _find_channel_path(network: Network, producer: Synapse) -> list[str]:
    """The nodes from `producer` to the next synapse, if nothing else depends on their order."""
    path: list[Node] = [producer]
    while len(consumers := network.consumers[path[-1].name]) == 1:
        if path[-1].name == network.output:
            break
        path += consumers
        if isinstance(consumer := consumers[0], Synapse):
            is_movable = producer.groups == consumer.groups == 1
            is_movable &= len(producer.weights) <= _MAX_CHANNELS
            return [node.name for node in path] if is_movable else []
        if not isinstance(consumer, Scale | Neuron | Pool):
            break
    return []


def _compute_cost(
    node: Synapse, faulty: Network, statistics: dict[str, np.ndarray], channel_count: int | None
) -> np.ndarray:
    """[position, channel]: the variance that stuck weights add, relative to the layer's own.

    The channels are the `channel_count` input channels of `node`, or else its outputs.
    """
    stuck, moments = faulty.by_name[node.name], InputMoments.from_statistics(statistics, node.name)
    assert isinstance(stuck, Synapse)
    size, output_count = channel_count or len(node.weights), len(node.weights)
    if stuck.stuck_mask is None or stuck.stuck_value is None or moments is None:
        return np.zeros((size, size), np.float32)

    def arrange(values: np.ndarray) -> np.ndarray:
        rows = values.reshape(output_count, channel_count or 1, -1).astype(np.float32)
        return (rows.swapaxes(0, 1) if channel_count else rows).reshape(size, -1)

    variance = arrange(np.broadcast_to(moments.deviation**2, (output_count, node.weights[0].size)))
    weights, is_stuck = arrange(node.read_weights), arrange(stuck.stuck_mask == -1)
    values = arrange(stuck.stuck_value) * is_stuck
    # The expansion of Σ is_stuck · variance · (weights − values)².
    cost = is_stuck @ (variance * weights**2).T - 2 * values @ (variance * weights).T
    cost += values**2 @ variance.T
    return cost / (float((variance * arrange(node.get_centred_weights()) ** 2).sum()) or 1)


def _permute_outputs(node: Node, order: np.ndarray) -> Node:
    if isinstance(node, Synapse):
        node = _replace_weights(node, node.read_weights)
        if node.read_bound is not None and node.read_bound.ndim:
            node = replace(node, read_bound=node.read_bound[order])
    arrays = {field: getattr(node, field) for field in node.get_stored_bits()}
    return node.replace_fields({field: a[order] for field, a in arrays.items() if a.ndim})


def _replace_weights(node: Synapse, weights: np.ndarray) -> Synapse:
    weights = weights.reshape(node.weights.shape)
    return replace(node, weights=weights, stuck_mask=None, stuck_value=None)
