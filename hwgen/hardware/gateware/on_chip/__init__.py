"""The on-chip pipeline: raw pixels to the input of the engines, and their output to a class."""
