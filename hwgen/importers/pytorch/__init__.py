"""Tracing PyTorch modules."""
