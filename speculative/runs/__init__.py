"""Stored work that a command resumes: run folders, jobs' files, and their models' identities."""
