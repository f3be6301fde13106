"""Passes that refuse a program which could not keep its meaning. They change nothing."""
