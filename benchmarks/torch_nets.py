"""The taggers' nets in idiomatic PyTorch, and weaver's ParticleNet and ParT."""

from itertools import batched, pairwise

import torch
from torch import nn

torch.set_num_threads(1)


def build_dense(widths, dropout, outputs=2):
    layers = []
    for (in_features, out_features), rate in zip(pairwise(widths), dropout, strict=True):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
        if rate:
            layers.append(nn.Dropout(rate))
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def build_nbody():
    return build_dense((21, 300, 300, 100, 100), (0.2, 0.2, 0.1, 0.1))


def build_convolutional(side, layers, widths, dropout):
    blocks, channels = [], 1
    for filters, size, pool in layers:
        blocks.append(nn.Conv2d(channels, filters, size))
        if pool:
            blocks.append(nn.MaxPool2d(2))
        blocks += [nn.ReLU(), nn.Dropout(dropout)]
        side, channels = (side - size + 1) // (1 + pool), filters
    head = build_dense((side**2 * channels, *widths), [dropout] * len(widths))
    return nn.Sequential(*blocks, nn.Flatten(), head).to(memory_format=torch.channels_last)


def build_cnn(pixels):
    return build_convolutional(pixels, [(64, 8, True), (64, 4, True), (64, 4, True)], (128,), 0.1)


def build_cnn1(pixels):
    layers = [(128, 4, False), (64, 4, True), (64, 4, False), (64, 4, True)]
    return build_convolutional(pixels, layers, (64, 256, 256), 0.0)


class PairFilters(nn.Module):
    """Applies every filter to every pair, and returns each filter's four largest outputs."""

    def __init__(self, inputs, filters, hidden):
        super().__init__()
        shapes = (2 * inputs, hidden), (1, hidden), (hidden, 1), (1, 1)
        self.w1, self.b1, self.w2, self.b2 = (
            nn.Parameter(torch.randn(filters, *shape)) for shape in shapes
        )

    def forward(self, particles, counts):
        groups = [particles]
        if particles.is_cpu:  # one unpadded jet's activations fit in the cache, which is faster
            lengths = counts.clamp(min=4).tolist()
            groups = [jet[None, :length] for jet, length in zip(particles, lengths, strict=True)]
        top_outputs = []
        for jets in groups:
            i, j = torch.triu_indices(jets.shape[1], jets.shape[1], 1, device=jets.device)
            pairs = torch.cat([jets[:, i], jets[:, j]], dim=-1).flatten(0, 1)
            hidden = torch.baddbmm(self.b1, pairs.expand(len(self.w1), -1, -1), self.w1).relu_()
            outputs = torch.baddbmm(self.b2, hidden, self.w2).relu()
            top_outputs.append(
                outputs.view(len(outputs), len(jets), -1).topk(4).values.transpose(0, 1)
            )
        return torch.cat(top_outputs).flatten(1)


class TwoParticle(nn.Module):
    def __init__(self, inputs=3, tracks=False):
        super().__init__()
        sizes = [(inputs, 64, 12), (7, 32, 28)][: 1 + tracks]
        self.branches = nn.ModuleList(PairFilters(*size) for size in sizes)
        self.head = build_dense((256 + 128 * tracks, 128 + 128 * tracks), (0.0,))

    def forward(self, *inputs):
        """`inputs` are the particles and their count per jet, for each branch in turn."""
        branches = zip(self.branches, batched(inputs, 2, strict=True), strict=True)
        return self.head(torch.cat([branch(*cloud) for branch, cloud in branches], 1))


class FlowNet(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.particle_net = build_dense((inputs, 100, 100, 256), (0.0,) * 3)[:-1]
        self.head = build_dense((256, 100, 100, 100), (0.0,) * 3)

    def forward(self, particles, weights):
        return self.head((self.particle_net(particles) * weights[..., None]).sum(1))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), build_dense((width, 4 * width), (0.0,), width)
        )

    def forward(self, queries, particles, **masks):
        particles = self.norm(particles)
        attended, _ = self.attention(
            self.norm(queries), particles, particles, need_weights=False, **masks
        )
        return queries + attended + self.dense(queries + attended)


class Transformer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding = build_dense((5, width, 4 * width), (0.0,) * 2, width)
        self.pair_embedding = build_dense((4, 16), (0.0,), 4)
        self.blocks = nn.ModuleList(Attention(width) for _ in range(4))
        self.token = nn.Linear(1, width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2))

    def forward(self, particles, pairs, mask):
        x, bias = self.embedding(particles), self.pair_embedding(pairs).permute(0, 3, 1, 2)
        bias = bias.masked_fill(~mask[:, None, None], -1e9).flatten(0, 1)
        *blocks, readout = self.blocks
        for block in blocks:
            x = block(x, x, attn_mask=bias)
        token = self.token(mask.sum(1)[:, None, None] / 50)
        return self.head(readout(token, x, key_padding_mask=~mask)[:, 0])


def build_lgatr():
    from benchmarks.torch_lgatr import LGATrTagger

    return LGATrTagger()


def build_weaver_particlenet(**options):
    from weaver.nn.model.ParticleNet import ParticleNet

    convolutions = [(16, (width,) * 3) for width in (64, 128, 256)]
    return ParticleNet(7, 2, convolutions, [(256, 0.1)], use_fusion=False, **options)


def build_weaver_part(**options):
    from weaver.nn.model.ParticleTransformer import ParticleTransformer

    return ParticleTransformer(7, 2, use_pre_activation_pair=False, trim=False, **options)
