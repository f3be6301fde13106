"""Passes that decide who loads and multiplies, and how far ahead: roles, rings and overlap."""
