"""Texts that come with their answers: translations and summaries, spans, and tags."""
