"""The daemon: a device behind the Open Inference Protocol."""
