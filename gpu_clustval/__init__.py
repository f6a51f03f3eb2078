"""Exact cluster validation indices, on CuPy with a NumPy fallback.

>>> import gpu_clustval as cv
>>> round(cv.silhouette_score([0, 1, 10, 11], [0, 0, 1, 1]), 3)
0.9
"""

import lazy_loader

__version__ = "0.4.1"

# __init__.pyi lists the public names. Each is imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
