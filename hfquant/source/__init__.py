"""The float model as its users load it, so that every target is written from one reading of it."""
