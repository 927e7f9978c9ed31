"""What the Triton kernels share: their selection, their launch, and kinematic formulas.

Only `selection.py` may be imported without Triton installed.
"""
