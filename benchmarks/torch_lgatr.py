"""A tagger on the `lgatr` package's L-GATr-slim, with the tokens that its paper describes."""

import torch
from lgatr import LGATrSlim

from jetjax.taggers.lgatr import SCALES, SIZES

SPURIONS = (1, 0, 0, 1), (1, 0, 0, -1), (1, 0, 0, 0)  # (E, px, py, pz), as the package orders them


class LGATrTagger(torch.nn.Module):
    """Maps scalars, (px, py, pz, E) in GeV and a mask, all in weaver's layout, to two logits."""

    def __init__(self, size="small", input_count=7, spurions=True):
        super().__init__()
        vectors, scalars, heads, layers, expansion = SIZES[size]
        self.momentum_unit, spurion_scale = SCALES[size]
        self.net = LGATrSlim(
            num_blocks=layers,
            in_v_channels=1,
            out_v_channels=0,
            hidden_v_channels=vectors,
            in_s_channels=1 + input_count,
            out_s_channels=2,
            hidden_s_channels=scalars,
            num_heads=heads,
            mlp_ratio=expansion,
        )
        token_vectors = spurion_scale * torch.tensor(
            [(0, 0, 0, 0), *(SPURIONS if spurions else ())]
        )
        token_scalars = torch.zeros(len(token_vectors), 1 + input_count)
        token_scalars[0, 0] = 1  # marks the class token
        self.register_buffer("token_vectors", token_vectors, persistent=False)
        self.register_buffer("token_scalars", token_scalars, persistent=False)

    def forward(self, particles, momenta, mask):
        def prepend_tokens(rows, values):
            return torch.cat([rows.expand(len(values), -1, -1), values], dim=1)

        particles, momenta, mask = particles.mT, momenta.mT, mask[:, 0].bool()
        pad = torch.nn.functional.pad
        vectors = prepend_tokens(self.token_vectors, momenta.roll(1, -1) / self.momentum_unit)
        scalars = prepend_tokens(self.token_scalars, pad(particles, (1, 0)))
        mask = pad(mask, (len(self.token_vectors), 0), value=True)
        return self.net(vectors[:, :, None], scalars, attn_mask=mask[:, None, None])[1][:, 0]
