from dataclasses import replace

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import InputError, Jets, Sample, features, kinematics
from tests import oracles
from tests.toys import PHOTON, make_toy_jets, shuffle_constituents


def test_kinematics_match_reference_formulas():
    p4 = np.asarray(make_toy_jets(20).p4[:, :10], float)
    pt, y, phi = oracles.compute_pt_y_phi(p4)
    for function, expected in (
        (kinematics.pt, pt),
        (kinematics.rapidity, y),
        (kinematics.phi, phi),
    ):
        assert_allclose(function(p4), expected, atol=1e-12)
    assert_allclose(kinematics.eta(p4), oracles.compute_eta(p4), atol=1e-12)


@pytest.mark.parametrize("width", [256, 512])
def test_phi_is_accurate_at_each_vector_width(width):
    xy = np.random.default_rng(0).normal(size=(2, 10_000)).astype(np.float32)
    angle = jax.jit(kinematics.angle, compiler_options={"xla_cpu_prefer_vector_width": width})
    assert_allclose(angle(*xy), np.arctan2(*xy[::-1].astype(float)), atol=5e-7)


def test_kinematics_wrap_around_phi_pi():
    jets = Jets.from_ptetaphim([100.0, 100.0], [0.0, 0.0], [3.1, -3.1])
    assert_allclose([jets.pt, jets.mass], [199.827, 8.316], atol=2e-3)
    assert_allclose(features.nsubjettiness(jets, 1), (np.pi - 3.1) * 200 / 199.827, rtol=1e-3)


def test_particle_with_zero_pt_is_padding():
    p4 = make_toy_jets(1).p4[0]
    with_beam = p4.copy()
    with_beam[-1] = (0, 0, 5, 5)
    assert_array_equal(*(features.nbody_basis(Jets.from_p4(x), 3) for x in (p4, with_beam)))


def test_slightly_spacelike_particle_has_zero_mass():
    assert Jets.from_p4([[3, 4, 0, 4.9999995]]).mass == 0


def test_clustering_uses_rapidity_instead_of_eta():
    transverse_mass = np.hypot(100, 170)
    jets = Jets.from_p4([[100, 0, transverse_mass * np.sinh(1), transverse_mass * np.cosh(1)]])
    assert_allclose([jets.rapidity, jets.eta], [1, 1.5774], atol=1e-4)
    # The heavy particle is nearest the second in rapidity, and the third in eta.
    others = Jets.from_ptetaphim([10.0, 10.0], [0.9, 1.6], [0.0, 0.0]).p4
    subjets = features.exclusive_subjets(Jets.from_p4(np.vstack([jets.p4, others])), 2, "ca")
    assert subjets.membership.tolist() == [0, 0, 1]


def test_constructors_are_differentiable():
    def compute_jet_pt(pt):
        return Jets.from_ptetaphim(pt, jnp.zeros(3), jnp.zeros(3)).pt

    assert_allclose(jax.grad(compute_jet_pt)(jnp.array([3.0, 4.0, 0.0])), [1, 1, 0])
    assert_allclose(
        jax.grad(lambda p4: Jets.from_p4(p4).pt)(jnp.array([[3.0, 4, 0, 5]])), [[0.6, 0.8, 0, 0]]
    )


def test_shifted_increments_log_pt_rapidity_and_phi():
    jets = make_toy_jets(3)
    before, after = (
        oracles.compute_pt_y_phi(x.p4[jets.mask]) for x in (jets, jets.shifted(0.1, 0.2, 0.3))
    )
    assert_allclose(after[0], before[0] * np.exp(0.1), rtol=1e-5)
    assert_allclose(after[1], before[1] + 0.2, atol=1e-4)
    assert_allclose(oracles.wrap_angle(after[2] - before[2]), 0.3, atol=1e-5)


def test_p4_is_float64_only_with_x64_enabled():
    assert Jets.from_p4([[3.0, 4, 0, 5]]).p4.dtype == np.float32
    with jax.enable_x64():
        assert Jets.from_p4([[3.0, 4, 0, 5]]).p4.dtype == np.float64
        assert Jets.from_p4(PHOTON[None]).p4.dtype == np.float32


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Jets.from_p4(np.ones((5, 3))), "shape"),
        (lambda: Jets.from_p4(np.ones((5, 4)), charge=np.ones(4)), "charge must have shape"),
        (lambda: Sample(Jets.from_p4([[[1, 1, 1, 2], [0, 0, np.nan, 1]]])), "jet 0, constituent 1"),
        (
            lambda: Sample(Jets.from_p4(np.broadcast_to(PHOTON, (1, 16385, 4)))),
            "the limit is 16384",
        ),
        (lambda: Sample(make_toy_jets(2), labels=[1, -1]), "jet 1: label is -1"),
        (lambda: Sample(make_toy_jets(2), weights=[1, np.inf]), "jet 1: weight"),
    ],
)
def test_invalid_input_raises_input_error(build, message):
    with pytest.raises(InputError, match=message):
        build()


def make_wrong_p4(name, mass=None):
    jets = make_toy_jets(20)
    p4 = jets.p4.astype(float)
    p4[~jets.mask] = PHOTON
    if mass is not None:
        p4[..., 3] = np.hypot(np.linalg.norm(p4[..., :3], axis=-1), mass)
    pt, _, phi = oracles.compute_pt_y_phi(p4)
    eta = oracles.compute_eta(p4)
    px, py, pz, energy = p4.T.swapaxes(1, 2)
    components = {
        "pT, eta, phi, E": (pt, eta, phi, energy),
        "eta, phi, pT, E": (eta, phi, pt, energy),
        "E, px, py, pz": (energy, px, py, pz),
        "pT, eta, phi, mass": (pt, eta, phi, 0 * pt + 0.3),
        "MeV": 1000 * p4.T.swapaxes(1, 2),
    }
    return np.stack(components[name], axis=-1) * jets.mask[..., None]


def load_from_npz(p4, directory):
    np.savez(directory / "jets.npz", p4=p4)
    return jetjax.load(directory / "jets.npz")


def to_awkward(p4):
    records = ak.zip(dict(zip(("px", "py", "pz", "E"), np.moveaxis(p4, -1, 0), strict=True)))
    return ak.from_regular(records)


ENTRY_POINTS = {
    "from_p4": lambda p4, _: Jets.from_p4(p4),
    "one jet on a device": lambda p4, _: Jets.from_p4(jnp.asarray(p4[0])),
    "awkward": lambda p4, _: Jets.from_awkward(to_awkward(p4)),
    "sample": lambda p4, _: Sample(Jets(p4, p4.any(axis=-1))),
    "compute": lambda p4, _: jetjax.compute(lambda x: x.pt, Jets(p4, p4.any(axis=-1))),
    "npz": load_from_npz,
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_every_entry_point_rejects_wrong_coordinates_and_unmasked_padding(entry_point, tmp_path):
    names = ["pT, eta, phi, E", "eta, phi, pT, E", "E, px, py, pz", "pT, eta, phi, mass"]
    if entry_point not in ("sample", "compute"):  # these take Jets, whose unit is always GeV
        names.append("MeV")
    for name in names:
        for mass in (None, 0.0):
            with pytest.raises(InputError, match=rf"(like|as in) \(?{name}"):
                ENTRY_POINTS[entry_point](make_wrong_p4(name, mass), tmp_path)
    jets = make_toy_jets(20)
    for fill_value in (-1, -999, 999):
        with pytest.raises(InputError, match=f"{fill_value}.*padding"):
            ENTRY_POINTS[entry_point](np.where(jets.mask[..., None], jets.p4, fill_value), tmp_path)


def test_negative_pt_is_rejected_unless_masked():
    pt = np.array([[30.0, 20.0, -1.0]])
    with pytest.raises(InputError, match=r"pT is -1.*mask"):
        Jets.from_ptetaphim(pt, 0.1, 0.2)
    assert Jets.from_ptetaphim(pt, 0.1, 0.2, mask=pt > 0).multiplicity == 2


def test_atypical_physical_momenta_are_accepted():
    jets = make_toy_jets(40)
    rng = np.random.default_rng(0)
    centered = jets.shifted(0, -jets.rapidity[:, None], -jets.phi[:, None])
    soft_and_centered = centered.p4 / 30  # px, py and pz then lie in the ranges of pT, eta and phi
    subjets = np.asarray(features.exclusive_subjets(jets.shifted(1.0), 3).p4)
    spacelike = jets.p4 * np.float32([1, 1, 1, 0.999])
    smeared = jets.p4 * rng.normal(1, 0.02, jets.p4.shape)
    for p4 in (centered.p4, soft_and_centered, subjets, spacelike, smeared, jets.total_p4[:, None]):
        for batch_or_jet in (p4, *p4):
            assert Jets.from_p4(batch_or_jet).mask.any()


def test_repr_shows_shape_dtype_and_fields():
    assert repr(make_toy_jets(2)) == "<Jets of shape (2,), 24 slots, float32; with charge, vertex>"


def test_padded_never_drops_a_constituent():
    jets = shuffle_constituents(make_toy_jets(5))[0]  # with padding between the constituents
    max_count = jets.multiplicity.max()
    padded = Sample(jets).padded(max_count)
    assert_array_equal(padded.p4[padded.mask], jets.p4[jets.mask])
    with pytest.raises(InputError, match=f"slots={max_count - 1}.* has {max_count} constituents"):
        Sample(jets).padded(max_count - 1)


def test_stated_unit_is_converted_to_gev_and_trusted():
    p4 = make_toy_jets(20).p4
    assert_allclose(Jets.from_p4(1000 * p4, unit="MeV").p4, p4, rtol=1e-6)
    assert_array_equal(Sample(Jets.from_p4(1000 * p4, unit="GeV")).jets.p4, 1000 * p4)


def test_event_ids_are_never_wrapped_or_rounded():
    large_ids = [2**64 - 1, 2**63]
    unsigned = Sample(make_toy_jets(2), event_ids=np.array(large_ids, np.uint64))
    signed = Sample(make_toy_jets(2), event_ids=[3.0, 4.0])
    assert Sample.concatenate([unsigned, signed]).event_ids.tolist() == [*large_ids, 3, 4]
    with pytest.raises(InputError, match="event_id mixes int64 and uint64"):
        Sample.concatenate([unsigned, signed.replace(event_ids=[-1, 0])])
    for event_ids in ([1.0, 1.5], [1.0, 2.0**60], np.float32([1, 2**25])):
        with pytest.raises(InputError, match=r"jet 1: event_id .* not an exact integer"):
            signed.replace(event_ids=event_ids)


def test_buckets_are_static_and_reset_by_indexing():
    jets = replace(make_toy_jets(4), buckets=((1, 8), (3, 24)))
    transform = jax.jit(lambda x: x.shifted(0.1).where(x.p4[..., 3] > 1).cleaned())
    assert transform(jets).buckets == jets.buckets
    assert jets[:2].buckets == Sample(jets).jets.buckets == ()
