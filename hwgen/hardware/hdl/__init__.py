"""The writer of Verilog and VHDL.

Amaranth's RTLIL becomes a word-level netlist (`rtlil`), which is simplified (`simplification`),
optionally triplicated (`triplication`) and split into modules (`partition`). Each module becomes
one syntax tree (`lowering`), which `verilog` and `vhdl` print.
"""
