"""Reading and writing NIR graphs."""
