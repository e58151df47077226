"""The files that put a core into another design: FuseSoC, Vivado IP and a C driver."""
