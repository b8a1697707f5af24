"""Measures and estimates speed for `tune`, `plan` and `evaluate`, and writes their tables."""
