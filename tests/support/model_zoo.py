"""Networks of SpikingJelly's model zoo, at a size that trains on 28 x 28 images on a CPU."""

import sys
from unittest import mock

import numpy as np
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from torch import nn

# The zoo imports torchvision only to download weights, and torchvision's wheel does not load beside
# a CPU-only torch.
_STUBS = {"torchvision", "torchvision.models", "torchvision.models.utils"} - sys.modules.keys()
sys.modules.update({name: mock.Mock() for name in _STUBS})
from spikingjelly.activation_based.model import parametric_lif_net, sew_resnet  # noqa: E402

for _name in _STUBS:
    del sys.modules[_name]

NEURON_OPTIONS = {"surrogate_function": surrogate.ATan(), "detach_reset": True}


class SewResNet(nn.Module):
    """The zoo's SEW-ResNet with one block per stage, and `width` channels instead of 64."""

    def __init__(self, connection, width, steps):
        super().__init__()
        options = {"cnf": connection, "spiking_neuron": neuron.IFNode, **NEURON_OPTIONS}
        body = sew_resnet.SEWResNet(sew_resnet.BasicBlock, [1, 1, 1, 1], 10, **options)
        body.conv1 = layer.Conv2d(1, width, 7, stride=2, padding=3, bias=False)
        body.bn1, body.inplanes = layer.BatchNorm2d(width), width
        for index in range(4):
            stage = body._make_layer(
                sew_resnet.BasicBlock, width << index, 1, 2 if index else 1, **options
            )
            setattr(body, f"layer{index + 1}", stage)
        body.fc = layer.Linear(8 * width, 10)
        self.body, self.steps = body, steps
        functional.set_step_mode(self, "m")

    def forward(self, images):
        return self.body(images.expand(self.steps, *images.shape)).mean(0)

    def compute_scores(self, images):
        functional.reset_net(self)
        return self(images)


class DvsGestureNet(parametric_lif_net.DVSGestureNet):
    """The zoo's network for 32 x 32 event frames instead of 128 x 128, and ten classes."""

    def __init__(self, channel_count):
        super().__init__(
            channel_count, neuron.ParametricLIFNode, decay_input=False, **NEURON_OPTIONS
        )
        layers = list(self.conv_fc)
        layers[-6], layers[-3] = layer.Linear(16 * channel_count, 128), layer.Linear(128, 100)
        self.conv_fc = nn.Sequential(*layers[:12], *layers[20:])
        functional.set_step_mode(self, "m")

    def compute_scores(self, frames):
        functional.reset_net(self)
        return self(frames.transpose(0, 1)).sum(0)


def create_event_frames(images, steps):
    """[sample, step, polarity, 32, 32] event counts, from moving each uint8 image in a square."""
    levels = np.pad(images[:, 0] // 64, ((0, 0), (2, 2), (2, 2))).astype(np.int8)
    offsets = [((0, 0), (0, 1), (1, 1), (1, 0))[step % 4] for step in range(steps + 1)]
    changes = np.diff([np.roll(levels, offset, (1, 2)) for offset in offsets], axis=0)
    events = np.stack([changes.clip(min=0), (-changes).clip(min=0)], axis=2)
    return events.swapaxes(0, 1).astype(np.float32)
