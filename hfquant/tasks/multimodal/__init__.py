"""Models that take both images and text."""
