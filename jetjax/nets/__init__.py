"""Flax NNX modules that map arrays to logits. Of two logits, the second is the signal's."""

from jetjax._kernels.convolution import convolve
from jetjax.features.jetclass import pair_inputs, particle_inputs
from jetjax.nets.attention import AttentionBlock, make_attention_bias
from jetjax.nets.buckets import BucketLayout
from jetjax.nets.dense import DenseNet
from jetjax.nets.dropout import Dropout
from jetjax.nets.edge_convolution import EdgeConvolution, find_nearest_neighbors
from jetjax.nets.extra_inputs import ExtraSizes, GroupSizes
from jetjax.nets.flow_net import FlowNet, ParticleSum
from jetjax.nets.image_net import ImageNet, Layer
from jetjax.nets.lgatr import LGATr
from jetjax.nets.normalization import BatchNorm
from jetjax.nets.pair_embedding import PairEmbedding
from jetjax.nets.pair_net import PairFilters, PairNet, TopPairs
from jetjax.nets.pair_net_plus import PairNetPlus
from jetjax.nets.part import ParT
from jetjax.nets.part_blocks import GatedBlock, NormFormerBlock
from jetjax.nets.particle_net import ParticleNet
from jetjax.nets.transformer import ParticleTransformer

__all__ = [
    "AttentionBlock",
    "BatchNorm",
    "BucketLayout",
    "DenseNet",
    "Dropout",
    "EdgeConvolution",
    "ExtraSizes",
    "FlowNet",
    "GatedBlock",
    "GroupSizes",
    "ImageNet",
    "LGATr",
    "Layer",
    "NormFormerBlock",
    "PairEmbedding",
    "PairFilters",
    "PairNet",
    "PairNetPlus",
    "ParT",
    "ParticleNet",
    "ParticleSum",
    "ParticleTransformer",
    "TopPairs",
    "convolve",
    "find_nearest_neighbors",
    "make_attention_bias",
    "pair_inputs",
    "particle_inputs",
]
