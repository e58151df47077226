"""A float network, spiking and not, under the same stuck synapses.

python examples/non_spiking_twins.py --data fashion-mnist --samples 10000 --epochs 5
"""

import argparse

from hwgen.data import load_dataset
from hwgen.training.floats import train_float

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", default="sample")
parser.add_argument("--model", default="mlp:784-256-128-10")
parser.add_argument("--faults", default="saf:0.3")
parser.add_argument("--samples", type=int)
parser.add_argument("--epochs", type=int, default=3)
options = vars(parser.parse_args())
options["data"] = load_dataset(options["data"])

print(f"{'mitigation':12}{'spiking':>9}{'ReLU':>9}")
for mitigation in ("none", "fragment", "compensate"):
    # One seed gives both networks the same fault map and the same initial weights.
    spiking, relu = (
        train_float(mitigation=mitigation, spiking=spikes, encoder="bits:8", **options).accuracy
        for spikes in (True, False)
    )
    print(f"{mitigation:12}{spiking:9.1%}{relu:9.1%}")
