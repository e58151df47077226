"""The build directory: writing one, and finding a model's values in it."""
