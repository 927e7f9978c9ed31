"""Write lgatr's float64 logits on seeded weights: `python -m tests.make_lgatr_fixture`.

It needs the `bench` extra. The tests need only the file that it writes.
"""

import json

import jax
import numpy as np
import torch

import jetjax
from benchmarks.torch_lgatr import LGATrTagger
from jetjax.data.synthetic import make_synthetic_jets
from tests.lgatr_weights import CASES, FIXTURE, make_seeded_weights


def make_momenta():
    """Return float32 jets from 0.5 to 6 TeV, of which the fastest are narrow and forward."""
    p4 = np.asarray(make_synthetic_jets(12, 40, pt=(450, 600)).p4, float)
    axis = p4.sum(axis=1, keepdims=True)[..., :3]
    axis /= np.linalg.norm(axis, axis=-1, keepdims=True)
    rapidity = np.linspace(0, np.log(10), len(p4))[:, None, None]
    longitudinal, energy = (p4[..., :3] * axis).sum(axis=-1, keepdims=True), p4[..., 3:]
    boosted = longitudinal * np.cosh(rapidity) + energy * np.sinh(rapidity)
    energy = energy * np.cosh(rapidity) + longitudinal * np.sinh(rapidity)
    return np.concatenate([p4[..., :3] + (boosted - longitudinal) * axis, energy], -1, dtype="f4")


def main():
    arrays = {"p4": make_momenta()}
    with jax.enable_x64():
        jets = jetjax.Jets.from_p4(arrays["p4"].astype(float))
        scalars = np.array(jetjax.nets.particle_inputs(jets))
    for name, options in CASES.items():
        particles = scalars[..., :0] if options.get("inputs") == "" else scalars
        spurions = options.get("spurions", True)
        net = LGATrTagger(options["size"], particles.shape[-1], spurions).double()
        shapes = {key: list(x.shape) for key, x in net.state_dict().items()}
        net.load_state_dict({k: torch.tensor(x) for k, x in make_seeded_weights(shapes).items()})
        inputs = [torch.tensor(np.array(x)).mT for x in (particles, jets.p4, jets.mask[..., None])]
        with torch.no_grad():
            arrays[name] = net(*inputs).numpy()
            single = net.float()(inputs[0].float(), inputs[1].float(), inputs[2]).numpy()
        arrays[f"{name}_shapes"] = json.dumps(shapes)
        print(name, "has a float32 error in the package of", abs(single - arrays[name]).max())
    np.savez_compressed(FIXTURE, **arrays)


if __name__ == "__main__":
    main()
