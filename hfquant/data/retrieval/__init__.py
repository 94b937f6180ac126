"""Queries, documents and their relevance, from rows or from a BEIR folder."""
