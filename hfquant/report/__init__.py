"""Measurements as data, and the card and plots made from them."""
