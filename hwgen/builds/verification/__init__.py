"""Verification of a build's RTL: simulation against the integer reference, and formal proofs."""
