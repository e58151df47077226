"""The cocotb testbench. A build's `tb/` has copies of these files, so they do not import hwgen."""
