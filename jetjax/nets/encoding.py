"""The representations from which a net's heads compute their outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from jetjax.nets.buckets import list_buckets


class Encoding(NamedTuple):
    """A net's representation of each jet, and of each particle.

    Attributes:
        jets: shape (jet_count, width).
        particles: for each bucket, shape (jet_count, length, width), in the order of the inputs.
    """

    jets: Float[Array, "jets width"]
    particles: Sequence[Float[Array, "jets slots width"]] = ()


def crop_to_particles(sequences: Sequence[Array], inputs: Any) -> list[Array]:
    """Remove what a net has appended to the particles of each bucket: collections, or padding."""
    lengths = (bucket["mask"].shape[1] for bucket in list_buckets(inputs))
    return [x[:, :length] for x, length in zip(sequences, lengths, strict=True)]


class EncodingNet(nnx.Module):
    """A net that applies its `head` to the `jets` of its `Encoding`. Auxiliary heads share both."""

    head: Any

    def encode(self, inputs: Any) -> Encoding:
        """Return the representations of a padded batch, or of a list of buckets."""
        raise NotImplementedError

    def __call__(self, inputs: Any) -> Float[Array, "jets outputs"]:
        return self.head(self.encode(inputs).jets)
