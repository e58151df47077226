"""Sweeps over training options."""
