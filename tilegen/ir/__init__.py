"""Tile IR: what the front end produces and the passes rewrite."""
