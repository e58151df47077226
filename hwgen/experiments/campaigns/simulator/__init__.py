"""The Numba fault simulator, which recomputes only the values that a fault changes."""
