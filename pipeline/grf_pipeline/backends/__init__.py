"""Where tasks run: on threads, or on Dask."""
