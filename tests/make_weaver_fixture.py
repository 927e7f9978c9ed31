"""Write weaver's float64 logits on seeded weights: `python -m tests.make_weaver_fixture`.

It needs the `bench` extra. The tests need only the file that it writes.
"""

import json

import numpy as np
import torch
from weaver.nn.model.ParticleNet import ParticleNet, ParticleNetTagger
from weaver.nn.model.ParticleTransformer import ParticleTransformer, ParticleTransformerTagger

from jetjax import kinematics
from tests.toys import make_toy_jets
from tests.weaver_files import FIXTURE, PARTICLES, VERTICES, make_seeded_weights, make_vertex_jets

SMALL = {"embed_dims": (8, 12), "pair_embed_dims": (6,), "num_heads": 3, "num_layers": 2}
SMALL |= {"num_cls_layers": 1, "fc_params": [(5, 0.1)]}
NETS = {
    "part": ParticleTransformer(4, 3, use_pre_activation_pair=False),
    "small_part": ParticleTransformer(4, 3, use_pre_activation_pair=False, **SMALL),
    "old_part": ParticleTransformer(4, 3, use_pre_activation_pair=True, **SMALL),
    "particlenet": ParticleNet(4, 3, [(5, (6, 8)), (5, (8,))], [(7, 0.1), (6, 0.1)]),
    "custom_part": ParticleTransformer(
        4,
        3,
        use_pre_activation_pair=False,
        activation="relu",
        remove_self_pair=True,
        block_ids_with_attn_mask=[0, 3],
        **SMALL | {"num_layers": 4, "fc_params": [(5, 0, "gelu")]},
    ),
    "vertex_part": ParticleTransformerTagger(3, 2, 3, use_pre_activation_pair=False, **SMALL),
    "part_v2": ParticleTransformer(4, 3, version=2, **SMALL),
    "plain_part_v3": ParticleTransformer(4, 3, version=3, **SMALL | {"pair_embed_dims": None}),
    "vertex_part_v3": ParticleTransformerTagger(3, 2, 3, version=3, **SMALL),
    "vertex_particlenet": ParticleNetTagger(
        3, 2, 3, [(5, (6, 8)), (3, (8,))], use_counts=False, trim=False
    ),
}


def make_momenta():
    """Return jets above `PARTICLES` and jets with few neighbours, half with massless particles."""
    p4 = make_toy_jets(8, slots=30).p4
    p4[::2, :, 3] = np.linalg.norm(p4[::2, :, :3], axis=-1)
    p4[0, 3:] = 0
    p4[1, 1:] = 0
    return p4


def compute_inputs(p4):
    """Return one jet's points, features, vectors and mask, as `save_config` defines them."""
    p4 = p4[p4[:, 3] > 0].astype(float)
    jet = p4.sum(axis=0)
    p4 = p4[np.argsort(-kinematics.pt(p4))[:PARTICLES]]
    deta = (kinematics.eta(p4) - kinematics.eta(jet)) * np.sign(jet[2])
    dphi = np.angle((p4[:, 0] + 1j * p4[:, 1]) / (jet[0] + 1j * jet[1]))
    features = [
        np.clip((np.log(np.hypot(p4[:, 0], p4[:, 1])) - 2) * 0.5, -5, 5),
        np.clip(np.log(p4[:, 3] / jet[3]) + 3, -1, 1),
        np.clip((np.hypot(deta, dphi) - 0.2) * 4, -5, 5),
        deta,
    ]
    pad_widths = [(0, 0), (0, PARTICLES - len(p4))]
    padded = [np.pad(x, pad_widths, "wrap") for x in ([deta, dphi], features, p4.T)]
    return *padded, np.pad(np.ones((1, len(p4))), pad_widths)


def compute_vertex_inputs(jets):
    """Return `compute_inputs` for one jet's particles and vertices, by `save_vertex_config`."""
    total = jets.p4.astype(float).sum(axis=0)
    order = np.argsort(-kinematics.pt(jets.p4))[: min(jets.mask.sum(), PARTICLES)]
    p4, vertices = jets.p4[order].astype(float), jets.collections["sv"]
    count = min(vertices.mask.sum(), VERTICES)
    vertex_p4 = vertices.p4[:count].astype(float)
    particle_features = [
        np.clip((np.log(kinematics.pt(p4)) - 2) * 0.5, -5, 5),
        np.sqrt(np.maximum(jets.extras["puppi"][order], 0)),
        np.clip((2 * (jets.per_jet["rho"] - 10) / (p4[:, 3] + 1) - 1) * 2, -1, 1),
    ]
    vertex_features = [
        np.clip(np.log(vertices.extras["dlen"][:count]) * 2, -5, 5),
        np.clip((kinematics.pt(vertex_p4) / kinematics.pt(total) - 0.1) * 10, -5, 5),
    ]
    inputs = []
    for x, features, length in (
        (p4, particle_features, PARTICLES),
        (vertex_p4, vertex_features, VERTICES),
    ):
        dphi = np.angle((x[:, 0] + 1j * x[:, 1]) / (total[0] + 1j * total[1]))
        points = [kinematics.eta(x) - kinematics.eta(total), dphi]
        arrays = points, features, x.T, np.ones((1, len(x)))
        inputs += [np.pad(np.array(y, float), [(0, 0), (0, length - len(x))]) for y in arrays]
    return inputs


def measure_initial_weights():
    """Return the shape and root mean square of each array of an untrained version 3."""
    torch.manual_seed(0)
    sizes = {"embed_dims": (96, 64), "pair_embed_dims": (64,), "fc_params": [(64, 0.1)]}
    state = ParticleTransformer(7, 2, version=3, num_layers=3, **sizes).state_dict()
    return {name: (x.shape, x.double().square().mean().sqrt().item()) for name, x in state.items()}


def main():
    p4 = make_momenta()
    shapes = {}
    logits = {}
    jets = make_vertex_jets(p4)
    plain_rows = map(compute_inputs, p4)
    vertex_rows = (compute_vertex_inputs(jets[index]) for index in range(len(p4)))
    plain_batch, vertex_batch = (
        [torch.tensor(np.array(x)) for x in zip(*rows, strict=True)]
        for rows in (plain_rows, vertex_rows)
    )
    for case, net in NETS.items():
        projection_prefix = "in_proj_" if case == "old_part" else "in_proj."
        state = net.state_dict()
        shapes[case] = {
            f"mod.{k.replace('in_proj.', projection_prefix)}": x.shape for k, x in state.items()
        }
        state = {
            k[4:]: torch.tensor(x).double() for k, x in make_seeded_weights(shapes[case]).items()
        }
        net.double().eval().load_state_dict(state)
        batch = vertex_batch if case.startswith("vertex") else plain_batch
        unused_index = 2 if case.endswith("particlenet") else 0  # the vectors, or the points
        arguments = [x for index, x in enumerate(batch) if index % 4 != unused_index]
        logits[case] = net(*arguments).detach().numpy()
    np.savez_compressed(
        FIXTURE,
        p4=p4,
        shapes=json.dumps(shapes),
        initial=json.dumps(measure_initial_weights()),
        **logits,
    )


if __name__ == "__main__":
    main()
