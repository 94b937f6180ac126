"""Conversations, in the layouts that fine-tuning tools and APIs write."""
