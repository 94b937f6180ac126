"""Images with their captions or questions, and synthetic ones that stand in for them."""
