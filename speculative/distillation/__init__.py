"""Trains a draft on its target's own output. `pipeline.py` has the steps in order."""
