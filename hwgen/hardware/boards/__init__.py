"""Board descriptions and their clocks."""
