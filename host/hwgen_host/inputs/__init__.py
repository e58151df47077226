"""Readers for users' samples: .npy, .npz, CSV and image files."""

from hwgen_host.inputs.inference import Inputs, read_inputs

__all__ = ["Inputs", "read_inputs"]
