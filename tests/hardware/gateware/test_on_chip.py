"""Cores with the on-chip pipeline against the host's pipeline, under Verilator."""

from dataclasses import replace

import numpy as np
import pytest
from amaranth import signed, unsigned
from amaranth.back import rtlil

import hwgen
from hwgen.builds.contents import compute_model_contents
from hwgen.errors import HwgenError
from hwgen.hardware.boards.board import load_board
from hwgen.hardware.gateware.on_chip.dataflow import LookupTable
from hwgen.hardware.planner import on_chip_search
from hwgen.hardware.planner.planning import plan_model
from hwgen.network import reference
from hwgen.network.model import Model
from hwgen.network.recordings import score_recording
from hwgen_host.driver import Driver
from hwgen_host.pipeline import Decoder, Encoder, Fragmenter, Pipeline, Quantiser
from hwgen_host.sequence_state import SequenceState
from hwgen_host.sequences import encode_recording
from hwgen_sim.verilator import Simulator
from support.networks import RandomNetworkBuilder
from support.plans import write_plan

BITS = Encoder("bits", 4, full_scale=3)


def draw_images(shape, count=40):
    """Images from black to white, so that the gain covers its range."""
    random = np.random.default_rng(0)
    brightness = np.linspace(0, 1.5, count).reshape(-1, *[1] * len(shape)) ** 2
    return (random.random((count, *shape)) ** 2 * brightness * 255).clip(0, 255).astype(np.uint8)


def create_image_pipeline(shape, steps, flat, encoder, decoder, fragmenter):
    pipeline = Pipeline.for_images(
        shape, steps, flat=flat, encoder=encoder, decoder=decoder, fragmenter=fragmenter
    )
    return pipeline.with_cut(draw_images(shape)).to_integer_arithmetic()


def create_model(pipeline, steps, output_count, spiking_output=False):
    low, high = pipeline.input_range
    builder = RandomNetworkBuilder(
        0, pipeline.input_shape, low=low, high=high, steps=steps, constant=pipeline.frames == 1
    )
    if len(pipeline.input_shape) == 3:
        builder.add_synapse(2, (1, 1), bits=4)
    builder.add_synapse(output_count, bits=4)
    if spiking_output:
        builder.add_neuron()
    return Model(builder.build_network(), pipeline)


def create_quantiser_pipeline(frames, quantiser, decoder):
    return Pipeline.for_real_values((21,), frames, quantiser, decoder)


CASES = {
    "default": lambda: create_model(
        create_image_pipeline(
            (1, 9, 7), 2, True, BITS, Decoder("entropy", 0.01), Fragmenter(overlap=1)
        ),
        2,
        11,
    ),
    "colour": lambda: create_model(
        create_image_pipeline(
            (3, 4, 5), 3, False, Encoder("threshold"), Decoder("entropy", 2.0), Fragmenter()
        ),
        3,
        5,
        spiking_output=True,
    ),
    "unscaled": lambda: create_model(
        create_image_pipeline(
            (1, 5, 5), 2, True, Encoder("bits", 3), Decoder("max"), Fragmenter(rms_target=None)
        ),
        2,
        7,
    ),
    "imported": lambda: create_model(
        create_quantiser_pipeline(
            1,
            Quantiser(low=-8, high=7, unit=1 / 15, zero=0.5, pixels=True),
            Decoder("mean", population=4),
        ),
        3,
        12,
        spiking_output=True,
    ),
    "events": lambda: create_model(
        create_quantiser_pipeline(4, Quantiser(low=0, high=255), Decoder("last")), 4, 3
    ),
}


def build_design(directory, model, is_wide, monkeypatch, fault_masks="rom"):
    board = load_board("generic")
    plan = plan_model(model, board, fault_masks, 100 if is_wide else 1e9)
    monkeypatch.setattr(on_chip_search, "_RATE_MARGIN", 0 if is_wide else 1e9)
    plan = on_chip_search.attach_pipeline(plan, model.pipeline.on_chip, board.max_bus_bits)
    return write_plan(directory / "design", model, plan), plan


@pytest.mark.parametrize(
    ("case", "is_wide"), [*((case, True) for case in CASES), ("default", False), ("colour", False)]
)
def test_raw_samples_give_the_hosts_scores_and_class(case, is_wide, tmp_path, monkeypatch):
    model = CASES[case]()
    directory, plan = build_design(tmp_path, model, is_wide, monkeypatch)
    pipeline, wire = model.pipeline, plan.wire
    samples = draw_images(pipeline.raw_shape)
    expected = model.scores(samples)
    assert len(set(expected.argmax(axis=1))) > 1
    records = pipeline.encode_records(samples, wire)
    with Simulator(directory, stalls=0.6 * is_wide) as simulator:
        results = simulator.exchange(records)
    np.testing.assert_array_equal(pipeline.decode_records(results, wire), expected)
    np.testing.assert_array_equal(wire.unpack_classes(results), expected.argmax(axis=1))
    inputs = pipeline.compute_network_inputs(pipeline.compute_core_inputs(samples, wire), wire)
    outputs = pipeline.compute_core_outputs(reference.run(model.network, inputs), wire)
    np.testing.assert_array_equal(results, wire.pack_results(outputs))


def create_video_model():
    quantiser = Quantiser(low=0, high=15, unit=1 / 15, pixels=True)
    return create_model(create_quantiser_pipeline(4, quantiser, Decoder("mean")), 4, 3)


@pytest.mark.parametrize("create", [CASES["colour"], create_video_model], ids=["stripes", "video"])
def test_a_streaming_core_gives_the_hosts_scores_on_each_step(create, tmp_path):
    model = create()
    path = hwgen.build(model, tmp_path / "design", streaming=True, pipeline="on-chip").path
    recording = np.random.default_rng(0).permutation(draw_images(model.pipeline.sample_shape, 21))
    steps = encode_recording(model.pipeline, recording, model.network.steps)
    expected = score_recording(model, steps)
    simulator = Simulator(path, taps=True, stalls=0.4, samples_expected=1)
    with Driver(path, simulator) as driver:
        state, wire, scores = SequenceState(driver, 0), driver.manifest.wire, []
        for part in np.split(recording, [5, 6, 14]):
            scores.append(state.compute_scores(part))
            # Another sequence of one step leaves the encoder on its second mask.
            driver.exchange(wire.pack(np.ones((1, 1, *wire.input.shape), np.uint8)))
            state.release_core()
    np.testing.assert_array_equal(np.concatenate(scores), expected)
    np.savez(tmp_path / "recording.npz", recording=recording)
    result = hwgen.verify(path, data=tmp_path / "recording.npz")
    assert wire.takes_raw_pixels and (result.samples, result.mismatches) == (len(steps), 0)


def test_a_ram_design_takes_only_models_with_its_pipeline(tmp_path, monkeypatch):
    model = CASES["default"]()
    directory, plan = build_design(tmp_path, model, False, monkeypatch, "ram")
    assert compute_model_contents(directory, model).banks
    model.pipeline.check_wire(plan.wire)
    other = replace(model.pipeline, encoder=replace(model.pipeline.encoder, full_scale=2))
    with pytest.raises(HwgenError, match="differs from the design's on-chip pipeline"):
        other.check_wire(plan.wire)
    with pytest.raises(HwgenError, match="cut='batch' needs the pipeline on the host"):
        model.pipeline.encode_records(draw_images((1, 9, 7)), plan.wire, "batch")


def test_a_float_encoder_takes_only_samples_that_8_bits_keep():
    model = CASES["unscaled"]()
    pipeline = replace(model.pipeline, encoder=Encoder("bits", 3))
    plan = plan_model(model, load_board("generic"))
    wire = on_chip_search.attach_pipeline(plan, pipeline.on_chip, 64).wire
    images = draw_images((1, 5, 5))
    assert (
        pipeline.encode_records(images / 255, wire) == pipeline.encode_records(images, wire)
    ).all()
    with pytest.raises(HwgenError, match="takes 8-bit pixels"):
        pipeline.encode_records(np.full((1, 25), 18.3 / 255), wire)


def test_a_table_holds_a_mask_of_over_64_lanes():
    for entries, shape in (([1 << 127, 0], unsigned(128)), ([-8, 7], signed(4))):
        table = LookupTable(entries)
        rtlil.convert(table)
        assert table.data.shape() == shape
