"""Fault-injection campaigns: one fault at a time, over a whole test set."""
