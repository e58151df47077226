"""The blocks that engines are built from."""
