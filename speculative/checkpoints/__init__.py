"""Finds, checks and reads stored models and their tokenizers."""
