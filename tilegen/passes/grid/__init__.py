"""Passes that deal the grid's tiles to blocks: clusters, persistence and the order of tiles."""
