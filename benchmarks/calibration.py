"""Accuracy on unseen fault maps, as stored and calibrated, and the time of one calibration.

usage: python benchmarks/calibration.py MODEL FAULTS... --data DATA [--grow] [--rtl SAMPLES]
"""

import argparse
import tempfile
import time
from dataclasses import replace

import numpy as np

import hwgen
from hwgen.faults import FaultMap, LayerFaults, layers_of, parse_faults
from hwgen.faults.calibration import calibrate_model
from hwgen.network.evaluation import load_test_data, predict

# No training run uses these seeds.
MAP_SEEDS = range(1001, 1006)


def grow_map(network, spec, seed):
    """The network's own map, with faults of an unseen map added up to the ratio of `spec`."""
    own = FaultMap.from_network(network)
    added_ratio = (spec.ratios[0] - own.ratio) / (1 - own.ratio)
    added = spec.with_ratio(added_ratio).draw(layers_of(network), seed)
    layers = {}
    for name, old in own.layers.items():
        new = added.layers[name]
        value = np.where(old.stuck_mask, old.stuck_value, new.stuck_value)
        layers[name] = LayerFaults(old.layer, old.stuck_mask | new.stuck_mask, value)
    return FaultMap(layers)


def count_rtl_mismatches(model, data, samples):
    with tempfile.TemporaryDirectory() as directory:
        hwgen.build(model, f"{directory}/design", target_cycles=10_000)
        return hwgen.verify(f"{directory}/design", data=data, samples=samples).mismatches


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("faults", nargs="+", type=parse_faults)
    parser.add_argument("--data", required=True)
    parser.add_argument("--grow", action="store_true", help="keep the model's own faults")
    parser.add_argument("--rtl", type=int, help="verify the last map on this many samples")
    arguments = parser.parse_args()
    model = hwgen.Model.load(arguments.model)
    x, y = load_test_data(model, arguments.data)
    for spec in arguments.faults:
        as_stored, calibrated_accuracies, seconds = [], [], []
        for seed in MAP_SEEDS if any(spec.ratios) else MAP_SEEDS[:1]:
            if arguments.grow:
                fault_map = grow_map(model.network, spec, seed)
            else:
                fault_map = spec.draw(layers_of(model.network), seed)
            start = time.process_time()
            calibrated = calibrate_model(model, fault_map)
            seconds.append(time.process_time() - start)
            faulty = replace(model, network=fault_map.apply(model.network))
            as_stored.append(np.mean(predict(faulty, x) == y))
            calibrated_accuracies.append(np.mean(predict(calibrated, x) == y))
        print(
            f"{spec}: as stored {np.mean(as_stored):.2%}, calibrated "
            f"{np.mean(calibrated_accuracies):.2%} (lowest {min(calibrated_accuracies):.2%}), "
            f"{np.mean(seconds):.1f} CPU seconds",
            flush=True,
        )
    if arguments.rtl:
        print("RTL mismatches:", count_rtl_mismatches(calibrated, arguments.data, arguments.rtl))


if __name__ == "__main__":
    main()
