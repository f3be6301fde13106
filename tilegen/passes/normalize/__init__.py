"""Passes that bring the author's many ways to write a thing down to the few that others read."""
