"""The stored and transmitted formats: manifest, wire, registers, memory contents, model file."""
