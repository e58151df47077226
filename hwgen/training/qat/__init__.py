"""Quantisation-aware training: differentiable forms of the integer nodes."""
