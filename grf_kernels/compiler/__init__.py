"""All that imports Numba or LLVM: decorators, the disk cache, and operations on vectors."""
