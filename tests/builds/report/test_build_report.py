import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

import hwgen
from hwgen.builds.report.energy import estimate_node_energy
from hwgen.builds.report.images import render_fault_section
from hwgen.data import load_test_split
from hwgen.html import PALETTE
from hwgen.network.model import Model
from hwgen.plots import create_figure, render_inline_svg
from hwgen_common.formats.manifest import read_manifest
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Pipeline
from support.networks import FAMILIES, create_spiking_mlp, wrap_as_model


def read_images(page):
    matches = re.findall(r'base64,([^"]+)" alt="([^"]+)"', page)
    return {alt: np.array(Image.open(io.BytesIO(base64.b64decode(png)))) for png, alt in matches}


def build_report(model, out):
    return (hwgen.build(model, out).path / "report.html").read_text()


def test_the_report_shows_accuracy_cycles_and_fragments(tmp_path):
    pipeline = Pipeline.for_images(
        (1, 28, 28),
        2,
        flat=True,
        encoder=Encoder("threshold"),
        decoder=Decoder(),
        fragmenter=Fragmenter(),
    ).with_cut(load_test_split("sample", samples=50)[0])
    model = Model(
        create_spiking_mlp(784, 8, 10), pipeline, {}, {"data": "sample", "accuracy": 0.8125}
    )
    page = build_report(model, tmp_path / "design")
    engines = read_manifest(tmp_path / "design").engines
    slowest = max(engines, key=lambda engine: engine.cycles_per_sample)
    assert "81.2%" in page and f"The bottleneck is {slowest.name}." in page
    assert all(f">{engine.resources.luts:,}<" in page for engine in engines)
    images = read_images(page)
    for step, mask in enumerate(pipeline.fragmenter.compute_masks(pipeline.fragmenter.cut, 2)):
        fragment = images[f"the fragment of step {step}"]
        is_white = (fragment[2::5, 2::5] == 255).all(axis=2)
        assert is_white[mask.reshape(28, 28) == 0].all() and 0.1 < is_white.mean() < 0.9
        assert 100 < (fragment == ImageColor.getrgb(PALETTE[1])).all(axis=2).sum() < 1000
    assert images["its sensitivity map"].shape == (28, 28, 3)
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_the_fault_map_shows_where_the_faults_are():
    network = create_spiking_mlp(20, 6, 3, faults="none")
    mask = np.zeros((6, 20), int)
    mask[4, 11] = mask[1, 2] = -1
    faulty = replace(network.synapses[0], stuck_mask=mask, stuck_value=mask * 31)
    images = read_images(render_fault_section(network.with_nodes(faulty), "rom"))
    assert list(images) == ["dense0"]
    assert np.argwhere((images["dense0"] < 255).any(axis=2)).tolist() == [[1, 2], [4, 11]]


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_every_node_is_listed(family, tmp_path):
    network = family(5)
    page = build_report(wrap_as_model(network), tmp_path / "design")
    assert all(f">{node.name}<" in page for node in network.nodes)


def test_users_text_stays_text(tmp_path):
    network, name = create_spiking_mlp(5, 3), '<b a="1">&'
    synapse, scale = network.nodes
    network = replace(network, nodes=(replace(synapse, name=name), replace(scale, source=name)))
    model = replace(wrap_as_model(network), provenance={"data": name, "accuracy": 0.5})
    page = build_report(model, tmp_path / "design")
    assert "<b " not in page and "&lt;b a=&#34;1&#34;&gt;&amp;" in page


def test_a_plot_has_the_same_bytes_each_time_and_keeps_dollars():
    def draw_plot():
        with create_figure() as figure:
            figure.subplots().bar(["$a_$"], [1])
            return render_inline_svg(figure)

    assert draw_plot() == draw_plot() and "$a_$" in draw_plot()


def test_synapse_energy_follows_the_input_activity():
    model = wrap_as_model(create_spiking_mlp(20, 6, 3))
    node = model.network.synapses[0]
    estimate = estimate_node_energy(replace(model, activity={"input": 0.5}), node)
    # 2 steps × 120 synapses × half active, each a 6-bit read at 5 pJ per 32 bits.
    assert estimate.memory_pj == pytest.approx(120 * 6 * 5 / 32)
    assert estimate_node_energy(replace(model, activity={"input": 0.0}), node).logic_pj == 0
