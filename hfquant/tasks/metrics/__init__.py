"""Task metrics, which score a model against the data's labels and not against its float source."""
