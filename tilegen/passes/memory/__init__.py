"""Passes that give tiles addresses, and place the barriers, waits and fences that those need."""
