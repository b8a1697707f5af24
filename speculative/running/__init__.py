"""Drives the compiled loop from the host: shapes, programs and their costs."""
