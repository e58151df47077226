"""Gateware that connects the core to a link."""
