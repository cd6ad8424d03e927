"""Checking what producers and nodes send, and turning it into facts."""
