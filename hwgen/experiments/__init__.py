"""Experiments on models and builds: fault campaigns, sweeps and diagnostics."""
