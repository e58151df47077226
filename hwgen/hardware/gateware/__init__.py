"""The Amaranth generator: a plan in, Verilog out."""
