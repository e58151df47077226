"""Fault-aware, quantisation-aware training. `layers`, `assembly` and `options` need no torch."""
