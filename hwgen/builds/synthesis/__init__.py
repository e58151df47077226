"""Synthesis with Yosys: resources, logic depth and cell delay."""
