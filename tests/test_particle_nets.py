"""ParticleNet's kernels and ParT's pair inputs, against reference implementations."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax.features.jetclass import compute_pair_inputs, compute_particle_inputs, parse_variables
from jetjax.nets import BucketLayout
from jetjax.nets.edge_convolution import EdgeConvolution, find_nearest_neighbors
from jetjax.taggers.building import build_model
from tests.small_taggers import SMALL_OPTIONS
from tests.toys import make_toy_jets

NEIGHBOR_COUNT = 4


def apply_reference_convolution(convolution, particles, mask):
    """Compute every edge as in the paper, including those of the padding."""
    distances = ((particles[:, :, None] - particles[:, None]) ** 2).sum(axis=-1)
    distances += 1e6 * ~mask[:, None] + 1e9 * np.eye(particles.shape[1])[None]
    indices = distances.argsort(axis=-1)[..., :NEIGHBOR_COUNT]
    neighbors = particles[np.arange(len(particles))[:, None, None], indices]
    centers = jnp.broadcast_to(particles[:, :, None], neighbors.shape)
    edges = jnp.concatenate([centers, neighbors - centers], axis=-1)
    for layer in convolution.layers:
        edges = nnx.relu(layer(edges, mask[..., None]))
    return mask[..., None] * nnx.relu(edges.mean(axis=2) + convolution.shortcut(particles, mask))


def apply_chunked_convolution(convolution, particles, mask):
    layout = BucketLayout.from_arrays([mask])
    particles, mask = layout.concatenate([particles]), layout.concatenate([mask])
    neighbors = find_nearest_neighbors(particles, mask, NEIGHBOR_COUNT, layout)
    return layout.split(convolution(particles, neighbors, mask))[0]


@pytest.mark.slow
@pytest.mark.parametrize("use_running_average", [True, False])
def test_edge_convolution_equals_the_reference_implementation(x64, use_running_average):
    """Compare values, running statistics and gradients, over full, partial and empty chunks."""
    rng = np.random.default_rng(0)
    mask = rng.random((12, 30)) < np.linspace(0, 1, 12)[:, None]
    assert 112 < mask.sum() < 224 < mask.size
    particles = rng.normal(size=(12, 30, 3))
    weights = rng.normal(size=(12, 30, 6))
    convolution = EdgeConvolution(3, (5, 6), rngs=nnx.Rngs(0))
    convolution.set_attributes(use_running_average=use_running_average)
    graph, params, statistics = nnx.split(convolution, nnx.Param, ...)
    params, statistics = jax.tree.map(
        lambda x: x + rng.uniform(0, 0.3, x.shape), (params, statistics)
    )

    def compute_results(apply_convolution):
        def sum_outputs(params, particles):
            module = nnx.merge(graph, params, statistics, copy=True)
            values = apply_convolution(module, particles * mask[..., None], mask)
            return (values * weights).sum(), (values, nnx.state(module, nnx.BatchStat))

        compute_gradients = jax.jit(jax.grad(sum_outputs, (0, 1), has_aux=True))
        return jax.tree.leaves(compute_gradients(params, particles))

    results = map(compute_results, (apply_chunked_convolution, apply_reference_convolution))
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.slow
def test_particlenet_gives_equal_results_on_bucketed_and_padded_batches(x64):
    """The shortest bucket has fewer particles than neighbors, and one row is an empty jet."""
    sizes = np.array([9, 2, 14, 0, 3, 7, 20, 10])
    jets = make_toy_jets(len(sizes)).map_constituents(lambda x: x[:, :20])
    jets = jetjax.Jets.from_p4(jets.where(np.arange(20) < sizes[:, None]).p4)
    options = {"convolutions": [[4, 5], [6]], "neighbours": [5, 3], "fusion": 6, "hidden": [8]}
    graph, params, state = nnx.split(build_model("particlenet", **options), nnx.Param, ...)
    params = jax.tree.map(lambda x: np.asarray(x, float), params)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def compute_loss(params, jets):
        model = nnx.merge(graph, params, state, copy=True)
        logits = model(jets)
        loss = (nnx.softplus(logits[:, 0] - logits[:, 1]) * (sizes > 0)).sum()
        return loss, (logits[sizes > 0], nnx.state(model, nnx.BatchStat))

    actual = compute_loss(params, replace(jets, buckets=((3, 4), (3, 10), (2, 20))))
    expected = compute_loss(params, jets)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(expected[1]))
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(*leaves, rtol=1e-5, atol=1e-6, equal_nan=False)


def test_particlenet_options_equal_a_numpy_implementation():
    """Each convolution has its own neighbor count, and the sum is divided by `particles`."""
    options = {"convolutions": [[4], [5]], "neighbours": [5, 2], "hidden": [], "particles": 40}
    model = build_model("particlenet", use_counts=False, **options)
    model.eval()
    jets = make_toy_jets(1).map_constituents(lambda x: x[:, :9])
    inputs = jax.tree.map(lambda x: np.asarray(x[0]), model.features(jets))
    assert inputs["mask"].all()
    hidden, points = inputs["particles"], inputs["points"]
    for convolution, count in zip(model.net.convolutions, options["neighbours"], strict=True):
        distances = np.linalg.norm(points[:, None] - points, axis=-1) + 1e9 * np.eye(len(points))
        neighbors = hidden[distances.argsort(axis=1)[:, :count]]
        centers = np.broadcast_to(hidden[:, None], neighbors.shape)
        edges = np.concatenate([centers, neighbors - centers], axis=-1)
        edges = (edges @ np.asarray(convolution.layers[0].linear.kernel[...])).clip(0)
        shortcut = hidden @ np.asarray(convolution.shortcut.linear.kernel[...])
        hidden = points = (edges.mean(axis=1) + shortcut).clip(0)
    expected = hidden.sum(axis=0) / 40 @ np.asarray(model.net.head.layers[0].kernel[...])
    assert_allclose(nnx.jit(type(model).__call__)(model, jets)[0], expected, rtol=1e-3)


def test_collinear_pair_masses_are_accurate_in_float32():
    rng = np.random.default_rng(0)
    pt = rng.lognormal(4, 1, (1, 12))
    eta, phi = rng.normal(1.5, 0.01, (2, 1, 12))
    p4 = jetjax.Jets.from_ptetaphim(pt, eta, phi).p4
    exact = np.vectorize(Fraction)(p4[0].astype(float))
    squares = (exact[:, None] + exact) ** 2
    masses = (2 * squares[..., 3] - squares.sum(axis=-1)).astype(float)
    assert (masses.diagonal() > 0).any()  # the particles are massless up to rounding
    assert_allclose(
        jax.jit(compute_pair_inputs)(p4)[0, ..., 3], np.log(masses.clip(1e-8)), atol=0.01
    )


def test_particle_types_come_from_pdg_codes_and_neutrals_have_no_impact_parameter():
    codes = [211, -321, 130, 2112, 22, -11, 13]
    charge = [1, -1, 0, 0, 0, 1, -1]
    jets = jetjax.Jets.from_p4(
        make_toy_jets(1).p4[:, :7],
        pdg_id=[codes],
        charge=[charge],
        extras={"d0val": -np.ones((1, 7))},
    )
    names = "isChargedHadron,isNeutralHadron,isPhoton,isElectron,isMuon,d0val"
    inputs = compute_particle_inputs(jets, parse_variables(names))[0]
    assert_array_equal(inputs[:, :5], np.eye(5)[[0, 0, 1, 1, 2, 3, 4]])
    assert_array_equal(inputs[:, 5], -np.abs(charge))
    with pytest.raises(jetjax.InputError, match=r"needs each constituent's d0err.*cms-tracks"):
        compute_particle_inputs(jets, parse_variables("full"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("particlenet", {"inputs": "kine"}, "unknown inputs 'kine'; choose from kin, kinpid, full"),
        ("particlenet", {"inputs": "deta:a"}, "is not NAME:CENTRE"),
        ("particlenet", {"convolutions": [[4], []]}, "convolutions must be at least 1"),
        ("particlenet", {"neighbours": [8, 8]}, "has 2 values.*each of the 3 `convolutions`"),
        ("part", {"particles": 0}, "particles must be at least 1"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(jetjax.InputError, match=message):
        jetjax.named_tagger(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["particlenet", pytest.param("part", marks=pytest.mark.release)])
def test_training_from_scratch_learns_and_saves_its_weights(toys, tmp_path, name):
    run = jetjax.train(name, toys, tmp_path, learning_rate=0.01, epochs=8, **SMALL_OPTIONS[name])
    assert run.metrics["auc"] > 0.8
    assert jetjax.Run(tmp_path).hash_weights() == run.hash_weights()
