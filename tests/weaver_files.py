"""Seeded weights and files in weaver's formats, written without PyTorch."""

import json
import pickle
import zipfile
import zlib
from pathlib import Path

import numpy as np
import yaml

import jetjax

FIXTURE = Path(__file__).parent / "fixtures" / "weaver.npz"
FORMULAS = {
    "part_mask": "ak.ones_like(part_energy)",
    "ln_pt": "np.log(np.hypot(part_px, part_py))",
    "part_logerel": "np.log(part_energy/jet_energy)",
    "part_deltaR": "np.hypot(part_deta, part_dphi)",
}
FEATURES = [["ln_pt", 2, 0.5], ["part_logerel", -3, 1, -1, 1], ["part_deltaR", 0.2, 4], "part_deta"]
PARTICLES = 20
VERTICES = 3


def make_seeded_weights(shapes):
    """Return weights of realistic magnitude, with no 0 or 1 that could hide a conversion error."""

    def draw_array(name, shape):
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        if len(shape) > 1:
            return noise / np.float32(np.sqrt(np.prod(shape[1:])))
        return noise / 4 if name.endswith(("bias", "mean")) else np.exp(noise / 4)

    return {name: np.asarray(draw_array(name, shape)) for name, shape in shapes.items()}


def load_reference(case):
    """Return the weights, momenta and weaver logits of a case of `make_weaver_fixture`."""
    with np.load(FIXTURE) as saved:
        return (
            make_seeded_weights(json.loads(saved["shapes"].item())[case]),
            saved["p4"],
            saved[case],
        )


def save_config(path, labels=("label_a", "label_b", "label_c"), features=FEATURES, **overrides):
    groups = {"points": ["part_deta", "part_dphi"], "features": features, "mask": ["part_mask"]}
    content = {
        "new_variables": FORMULAS,
        "inputs": {f"pf_{k}": {"length": PARTICLES, "vars": x} for k, x in groups.items()},
        "labels": {"type": "simple", "value": list(labels)},
    }
    path.write_text(yaml.safe_dump(content | overrides))
    return path


def make_vertex_jets(p4):
    """Return jets with the extra `puppi`, the per-jet `rho`, and 0 to 5 secondary vertices."""
    generator = np.random.default_rng(0)
    puppi = np.where(p4[..., 3] > 0, generator.random(p4.shape[:2], np.float32), 0)
    puppi[:, 0] *= -1  # its square root is NaN
    vertex_p4 = p4.sum(axis=1, keepdims=True) * generator.uniform(0.1, 0.12, (len(p4), 5, 4))
    vertex_p4[..., 3] = np.hypot(np.linalg.norm(vertex_p4[..., :3], axis=-1), 20)
    vertex_p4[np.arange(5) >= np.arange(len(p4))[:, None]] = 0
    lengths = generator.exponential(size=(len(p4), 5)).astype(np.float32)
    vertices = jetjax.Jets.from_p4(vertex_p4.astype(np.float32), extras={"dlen": lengths})
    per_jet = {"rho": generator.uniform(10, 20, len(p4)).astype(np.float32)}
    return jetjax.Jets.from_p4(
        p4, extras={"puppi": puppi}, per_jet=per_jet, collections={"sv": vertices}
    )


def save_vertex_config(path):
    """Write a config with CMS's branch names, for the jets of `make_vertex_jets`."""
    features = {
        "pfcand": [["pfcand_pt_log", 2, 0.5], "pfcand_weight", ["pfcand_pileup", 1, 2, -1, 1]],
        "sv": [["sv_dlen_log", 0, 2], ["sv_ptrel", 0.1, 10]],
    }
    inputs = {}
    for name, prefix, length in (("sv", "sv", VERTICES), ("pf", "pfcand", PARTICLES)):
        groups = {
            "points": [f"{prefix}_etarel", f"{prefix}_phirel"],
            "features": features[prefix],
            "vectors": [f"{prefix}_{x}" for x in ("px", "py", "pz", "energy")],
            "mask": [f"{prefix}_mask"],
        }
        inputs |= {f"{name}_{k}": {"length": length, "vars": x} for k, x in groups.items()}
    new_variables = {
        "pfcand_mask": "ak.ones_like(pfcand_etarel)",
        "sv_mask": "awkward.ones_like(sv_etarel)",
        "pfcand_pt_log": "np.log(np.hypot(pfcand_px, pfcand_py))",
        "pfcand_weight": "np.sqrt(pfcand_puppi)",
        "excess": "rho - 10",
        "pfcand_pileup": "2 * excess / (pfcand_energy + 1)",
        "sv_dlen_log": "np.log(sv_dlen)",
        "sv_ptrel": "sv_pt / jet_pt",
    }
    return save_config(path, inputs=inputs, new_variables=new_variables)


def _pickle_value(value):
    return pickle.dumps(value, 2)[2:-1]


def pickle_tensor(key, shape, strides, offset=0):
    """Return the pickle opcodes that rebuild a view of the storage `key`."""
    storage = (
        b"(" + _pickle_value("storage") + b"ctorch\nFloatStorage\n" + _pickle_value(key) + b"tQ"
    )
    layout = b"".join(map(_pickle_value, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tR"


def save_pickle(path, entries, storages):
    items = b"".join(_pickle_value(name) + opcodes for name, opcodes in entries.items())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02ccollections\nOrderedDict\n)R(" + items + b"u.")
        for key, values in storages.items():
            archive.writestr(f"a/data/{key}", values.tobytes())
    return path


def save_state(path, state):
    entries = {
        name: pickle_tensor(name, x.shape, tuple(stride // 4 for stride in x.strides))
        for name, x in state.items()
    }
    return save_pickle(path, entries, state)
