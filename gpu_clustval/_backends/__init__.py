"""An array namespace and the performance-critical reductions, for NumPy and for CUDA.

Distances are computed one tile at a time and reduced immediately. An n x n matrix would not fit in
memory, and reducing a tile that is still in cache or in registers costs little.
"""
