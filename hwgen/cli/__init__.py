"""The command line: one module a command, each a thin cover on a function in `hwgen`."""
