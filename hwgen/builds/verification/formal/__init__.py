"""Formal proofs of a build's bus protocols, FIFOs, width converters and error correction."""
