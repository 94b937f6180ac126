"""Models that search: embedders and rerankers."""
