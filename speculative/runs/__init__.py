"""Stored work that a command resumes: run folders, jobs' files, and what identifies their models."""
