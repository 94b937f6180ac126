"""Turns samples into a model's arguments: tokens, pixels or audio features."""
