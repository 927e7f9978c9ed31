"""Jet substructure and tagging for the LHC, native to JAX.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that a program
pays only for the parts that it touches.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
