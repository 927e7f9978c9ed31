"""The full Lund tree, against a recursion over FastJet's clustering history."""

import fastjet
import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jetjax
from jetjax import Jets, features
from tests import oracles
from tests.toys import make_edge_case_jets, make_toy_jets


def list_expected_nodes(jet, kt_min, path=""):
    """Map the path to each node, such as "hs" for harder and then softer, to its five values."""
    harder, softer = fastjet.PseudoJet(), fastjet.PseudoJet()
    if not jet.has_parents(harder, softer):
        return {}
    if softer.pt() > harder.pt():
        harder, softer = softer, harder
    delta = harder.delta_R(softer)
    if softer.pt() * delta < kt_min:
        return list_expected_nodes(harder, kt_min, path)
    psi = np.arctan2(softer.rap() - harder.rap(), harder.delta_phi_to(softer))
    z = softer.pt() / (softer.pt() + harder.pt())
    return (
        {path: (delta, softer.pt() * delta, z, psi, jet.m())}
        | list_expected_nodes(harder, kt_min, path + "h")
        | list_expected_nodes(softer, kt_min, path + "s")
    )


def list_node_indices(nodes, index=0, parent=-1, path=""):
    if index < 0 or not nodes.mask[index]:
        return {}
    assert nodes.parent[index] == parent < index
    assert nodes.is_primary[index] == ("s" not in path)
    return (
        {path: index}
        | list_node_indices(nodes, nodes.harder[index], index, path + "h")
        | list_node_indices(nodes, nodes.softer[index], index, path + "s")
    )


def assert_tree_matches_fastjet(jets, kt_min, **tolerances):
    tree = jax.device_get(features.lund_tree(jets, kt_min))
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        sequence = oracles.cluster_one_jet(p4, "ca")
        expected = list_expected_nodes(sequence.inclusive_jets()[0], kt_min or 0)
        nodes = jax.tree.map(lambda x, row=row: x[row], tree)
        indices = list_node_indices(nodes)
        assert indices.keys() == expected.keys()
        assert_array_equal(nodes.mask, np.arange(jets.slots) < len(expected))
        actual = np.stack(nodes[:5], axis=-1)
        for path, index in indices.items():
            assert_allclose(actual[index], expected[path], **tolerances)
        assert_array_equal(actual[~nodes.mask], 0)
        assert_array_equal(np.stack(nodes[5:8])[:, ~nodes.mask], -1)
    return tree


@pytest.mark.parametrize("kt_min", [None, 1.0, 30.0])
def test_tree_matches_fastjet(x64, kt_min):
    jets = make_toy_jets(30, slots=40, dtype=float)
    tree = assert_tree_matches_fastjet(jets, kt_min, rtol=1e-8)
    assert 0 < tree.mask.sum() <= (jets.multiplicity - 1).sum() * (0.8 if kt_min else 1)


def test_tree_of_maximal_depth_matches_fastjet(x64):
    """On a spiral, each soft particle is nearer to the hard one than to any that is left."""
    index = np.arange(40)
    angle, pt = 0.8**index * (index < 39), np.where(index == 39, 500.0, 1.0)
    jets = Jets.from_ptetaphim(pt, angle * np.cos(2.4 * index), angle * np.sin(2.4 * index), 0.1)
    assert (
        assert_tree_matches_fastjet(jets[None], None, rtol=1e-7, atol=1e-9).is_primary.sum() == 39
    )


def test_float32_masses_have_no_cancellation():
    jets = make_toy_jets(30, slots=40).shifted(rapidity=2.0)
    masses = np.sort(features.lund_tree(jets).mass)
    for row, p4 in enumerate(oracles.get_unpadded_momenta(jets)):
        sequence = oracles.cluster_one_jet(p4, "ca")
        expected = sorted(
            x[4] for x in list_expected_nodes(sequence.inclusive_jets()[0], 0).values()
        )
        assert_allclose(masses[row, -len(expected) :], np.maximum(expected, 0), rtol=1e-3)


def test_lundnet_inputs_are_logarithms_and_a_folded_angle():
    jets = Jets.from_ptetaphim([100.0, 25.0], [0.0, 0.3], [0.0, -0.4])
    inputs = features.lund_tree(jets).lundnet_inputs
    expected = np.log(0.2), np.log(0.5), np.arctan(0.3 / -0.4), np.log(jets.mass), np.log(12.5)
    assert_allclose(inputs, [expected, [0] * 5], rtol=1e-5)


def test_feature_set_writes_one_entry_per_node(tmp_path):
    jets = make_edge_case_jets()[1:4]
    path = jetjax.write_features(jetjax.Sample(jets), "lund_tree", tmp_path / "a.pq")
    table = pq.read_table(path).to_pydict()
    assert table["lund_tree_parent"] == [[], [-1], [-1]]
    assert table["lund_tree_is_primary"] == [[], [True], [True]]
    assert_allclose(table["lund_tree_mass"][1], jets.mass[1], rtol=1e-4)
