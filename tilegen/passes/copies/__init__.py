"""Passes that choose the instructions for the copies which no ring took."""
