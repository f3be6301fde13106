"""Estimates a launch's time from its PTX and SASS, with no GPU. docs/timing.md is the manual."""
