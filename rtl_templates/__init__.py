"""Jinja templates for memories, vendor wrappers, Tcl and constraints."""
