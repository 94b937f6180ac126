"""Checkpoints and tables for other runtimes."""
