"""Converting a JAX function with symbolic shapes to ONNX, including its control flow.

`graph` builds nodes. `elementwise` and `rules` translate the primitives that have ONNX
counterparts, and `rewrites` decomposes other primitives into those. `translation` interprets a
jaxpr.
"""
