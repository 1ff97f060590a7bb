"""DeepSparse's routes, under /v2."""
