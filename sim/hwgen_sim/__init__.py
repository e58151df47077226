"""Simulation of a build directory: the Verilator harness and the testbenches."""
