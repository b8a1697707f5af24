"""Constrained output, on the host: from a schema, an expression or choices to a table of tokens."""
