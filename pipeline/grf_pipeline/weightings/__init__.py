"""What gives α: a forest, a kernel, nearest neighbours or nothing at all."""
