"""The pipeline: raw samples to the network's input, and its output to scores."""

from hwgen_host.pipeline.decoder import Decoder
from hwgen_host.pipeline.encoders import Encoder, Normaliser, Quantiser
from hwgen_host.pipeline.fragmenter import Cut, Fragmenter
from hwgen_host.pipeline.pipeline import Pipeline
from hwgen_host.pipeline.scaling import FeatureScaler, InputLimits

__all__ = [
    "Cut",
    "Decoder",
    "Encoder",
    "FeatureScaler",
    "Fragmenter",
    "InputLimits",
    "Normaliser",
    "Pipeline",
    "Quantiser",
]
