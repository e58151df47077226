"""The memory component that holds weights, parameters and state."""
