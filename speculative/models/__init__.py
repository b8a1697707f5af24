"""The model families, one file each, their shared layers, and `LoadedModel`, which runs one."""
