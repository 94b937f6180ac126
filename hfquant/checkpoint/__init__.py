"""Checkpoints on disk: the manifest, the streaming reader and writer, and the strict loader."""
