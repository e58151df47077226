"""The build report's images: where the faults are, and how a sample is fragmented."""

import numpy as np
from markupsafe import Markup
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageColor

from hwgen.builds.verification.stimulus import suits_embedded_sample
from hwgen.data import load_test_split
from hwgen.html import (
    PALETTE,
    render_bar,
    render_gallery,
    render_image,
    render_section,
    render_table,
)
from hwgen.network.evaluation import get_training_dataset
from hwgen.network.graph import Network
from hwgen.network.model import Model
from hwgen.network.nodes import Synapse
from hwgen_host.pipeline import Quantiser

_MAP_CELLS = 160
_MAX_FRAGMENTS = 8
_FRAGMENT_PIXELS = 160
_COLOURS = np.array([ImageColor.getrgb(colour) for colour in PALETTE])
_HEAT = np.array([[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]])
_MASK_STORAGE = {
    "rom": "A mask ROM beside each weight ROM holds them.",
    "ram": "The host loads them into mask RAMs.",
    "baked": "They are folded into the stored weights.",
}


def render_fault_section(network: Network, fault_masks: str) -> Markup:
    rows, maps = [], []
    for node in network.synapses:
        categories = _classify_faults(node)
        counts = [int(np.count_nonzero(flags)) for flags in categories]
        fraction = sum(counts) / node.weights.size
        rows.append(
            [node.name, node.weights.size, render_bar(fraction, f"{fraction:.1%}"), *counts]
        )
        if fraction:
            maps.append(render_image(_draw_fault_map(categories), node.name))
    if not maps:
        return render_section("Faults", "No synapse is stuck.")
    header = ["Layer", "Synapses", "Faulty", "Stuck below 0", "Stuck at 0 or above", "Stuck bits"]
    return render_section(
        "Faults",
        f"{_MASK_STORAGE[fault_masks]} In the maps, outputs run down and inputs across. "
        "Blue is stuck "
        "below 0, orange at 0 or above, and green in some bits; large layers are averaged.",
        render_table(header, rows),
        render_gallery(maps),
    )


def render_input_section(model: Model) -> Markup:
    pipeline = model.pipeline
    decoding = f"Results are decoded by {pipeline.decoder.kind}."
    if isinstance(pipeline.encoder, Quantiser) or len(pipeline.sample_shape) != 3:
        low, high = pipeline.input_range
        return render_section(
            "Input", f"Samples enter as integers from {low} to {high}. {decoding}"
        )
    channels, height, width = pipeline.sample_shape
    original = Image.fromarray(load_test_split("sample", samples=1)[0][0, 0])
    image = np.array(original.resize((width, height)))
    sample = np.tile(image, (1, channels, 1, 1))
    images = [render_image(image, "a sample")]
    text = "The image is from Fashion-MNIST"
    if not suits_embedded_sample(model):
        text += f", and stands in for {get_training_dataset(model) or 'the data'}"
    text += ". "
    if pipeline.fragmenter and (cut := pipeline.fragmenter.cut):
        own_fragmenter = pipeline.with_cut(sample).fragmenter
        assert own_fragmenter and own_fragmenter.cut
        images += [
            render_image(_draw_heat_map(own_fragmenter.cut.sensitivity), "its sensitivity map"),
            render_image(_draw_heat_map(cut.sensitivity), "the training data's sensitivity map"),
            render_image(
                _COLOURS[cut.stripes % len(_COLOURS)].astype(np.uint8),
                f"the stored cut, at {cut.angle}°",
            ),
        ]
        masks = (
            pipeline.fragmenter.compute_masks(cut, pipeline.frames).reshape(-1, height, width) > 0
        )
        fragments = pipeline.fragments(sample)[0, :_MAX_FRAGMENTS].mean(axis=1)
        images += [
            render_image(
                _draw_fragment(fragment, cut.stripes == step, masks[step]),
                f"the fragment of step {step}",
            )
            for step, fragment in enumerate(_normalize_levels(fragments))
        ]
        text += "The host cuts each sample into stripes of equal sensitivity, one for each step. "
        if overlap := pipeline.fragmenter.overlap:
            text += f"A fragment is its stripe and an overlap of {overlap} pixels. "
        text += "The stripe is grey and outlined in orange, its overlap is blue, and the pixels "
        text += "that the step does not see are white. "
    encoder = pipeline.encoder
    name = f"bits:{encoder.bits}" if encoder.kind == "bits" else encoder.kind
    return render_section(
        "Input", f"{text}The encoder is {name}. {decoding}", render_gallery(images)
    )


def _classify_faults(node: Synapse) -> list[np.ndarray]:
    """[output, input] flags: stuck below 0, stuck at 0 or above, and stuck in some bits."""
    if node.stuck_mask is None or node.stuck_value is None:
        return [np.zeros((1, 1), bool)] * 3
    mask, value = (v.reshape(len(v), -1) for v in (node.stuck_mask, node.stuck_value))
    whole = mask == -1
    return [whole & (value < 0), whole & (value >= 0), ~whole & (mask != 0)]


def _draw_fault_map(categories: list[np.ndarray]) -> np.ndarray:
    size = [min(side, _MAP_CELLS) for side in categories[0].shape[::-1]]
    fractions = [
        np.array(Image.fromarray(flags * np.uint8(255)).resize(size, Image.Resampling.BOX)) / 255
        for flags in categories
    ]
    tint = np.stack(fractions, axis=-1) @ (255 - _COLOURS[: len(categories)])
    return (255 - tint).clip(0).astype(np.uint8)


def _draw_fragment(levels: np.ndarray, stripe: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """RGB bytes, enlarged so that the stripe's outline is thinner than a pixel."""
    grey = np.stack([levels] * 3, axis=-1)
    colours = np.where(stripe[..., None], grey, (grey + _COLOURS[0]) // 2)
    colours = np.where(mask[..., None], colours, 255)
    zoom = max(1, _FRAGMENT_PIXELS // max(levels.shape))
    colours, stripe = (values.repeat(zoom, 0).repeat(zoom, 1) for values in (colours, stripe))
    interior = sliding_window_view(np.pad(stripe, 2, "edge"), (5, 5)).all(axis=(2, 3))
    colours[stripe & ~interior] = _COLOURS[1]
    return colours.astype(np.uint8)


def _normalize_levels(values: np.ndarray) -> np.ndarray:
    return (255 * values / (values.max() or 1)).astype(np.uint8)


def _draw_heat_map(values: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 255, len(_HEAT))
    channels = [np.interp(_normalize_levels(values), stops, channel) for channel in _HEAT.T]
    return np.stack(channels, axis=-1).astype(np.uint8)
