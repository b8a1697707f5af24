"""Measures drafters: how often they agree with the target, and what they cost."""
