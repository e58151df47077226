"""The one IR, integer or float32: its nodes, its graph, its reference and its model file."""
