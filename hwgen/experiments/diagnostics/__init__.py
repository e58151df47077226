"""Per-layer diagnostics of a faulty network."""
