"""`compute` on Awkward arrays returns results with the input's nesting."""

import awkward as ak
import numpy as np
import pytest
import vector
from numpy.testing import assert_allclose

from jetjax import InputError, Jets, compute
from tests.toys import make_toy_jets

JETS = make_toy_jets(8)
LISTS = ak.values_astype(JETS.to_awkward()[["px", "py", "pz", "E"]], float)
EVENTS = ak.unflatten(LISTS, [2, 0, 3, 1, 2, 0])


def sum_px(jets):
    return jets.total_p4[:, 0]


def assert_arrays_close(actual, expected):
    assert str(actual.type).replace("32", "64") == str(expected.type)
    assert ak.almost_equal(actual, expected, rtol=1e-5, atol=1e-3, dtype_exact=False)


@pytest.mark.parametrize(
    "array",
    [
        LISTS,
        EVENTS,
        EVENTS[::-1],
        EVENTS[[4, 0, 4], 1:],
        EVENTS[:0],
        EVENTS[[1, 5]],
        EVENTS[:, :, :0],
        ak.firsts(EVENTS),
        ak.pad_none(EVENTS, 2, clip=True),
        ak.pad_none(EVENTS, 30, axis=2),
        EVENTS.mask[np.arange(6) % 3 > 0],
        EVENTS.mask[EVENTS.E > 20],
        ak.unflatten(EVENTS, [4, 0, 2]),
        ak.zip({x: ak.pad_none(EVENTS[x], 30, axis=2) for x in EVENTS.fields}),
        ak.with_field(EVENTS, ak.singletons(EVENTS.px, axis=2), "tracks"),
    ],
)
def test_result_has_input_nesting(array):
    assert_arrays_close(compute(sum_px, array), ak.sum(array.px, axis=-1))


@pytest.mark.parametrize("array", [EVENTS, ak.firsts(EVENTS), ak.pad_none(EVENTS, 2, clip=True)])
def test_typetracer_gives_form_of_real_result(array):
    def summarize_jets(jets):
        return {"p4": jets.total_p4, "hard": jets.where(jets.p4[..., 3] > 20)}

    actual = compute(summarize_jets, ak.to_backend(array, "typetracer"))
    for name, expected in compute(summarize_jets, array).items():
        assert ak.backend(actual[name]) == "typetracer"
        assert actual[name].layout.form == expected.layout.form


def test_records_with_constituents_and_collections_are_accepted():
    vertices = ak.mask(EVENTS[:, :, :2], ak.local_index(EVENTS, axis=1) != 1)
    records = ak.zip({"constituents": EVENTS, "sv": vertices}, depth_limit=2)
    expected = ak.sum(EVENTS.px, axis=-1) - ak.fill_none(ak.sum(vertices.px, axis=-1), 0)
    for select_jets in (lambda x: x, lambda x: ak.pad_none(x, 2)):
        actual = compute(lambda x: sum_px(x) - sum_px(x.collections["sv"]), select_jets(records))
        assert_arrays_close(actual, select_jets(expected))


def test_polar_coordinates_and_records_of_lists_are_accepted():
    vectors = vector.Array(EVENTS)
    columns = {x: getattr(vectors, x) for x in ("pt", "eta", "phi", "mass")}
    for array in (ak.zip(columns), ak.Array(columns | {"run": np.arange(6)})):
        assert_arrays_close(compute(sum_px, array), ak.sum(EVENTS.px, axis=-1))


def test_pytree_and_jets_results_are_nested():
    actual = compute(lambda x: {"p4": x.total_p4, "hard": x.where(x.p4[..., 3] > 20)}, EVENTS)
    assert str(actual["p4"].type) == "6 * var * 4 * float32"
    assert_allclose(ak.flatten(actual["p4"]), JETS.total_p4, rtol=1e-5, atol=1e-3)
    assert_arrays_close(actual["hard"].px, EVENTS.px[EVENTS.E > 20])


def test_from_awkward_makes_missing_jet_empty():
    jets = Jets.from_awkward(ak.firsts(EVENTS))
    assert jets.multiplicity.tolist() == ak.fill_none(ak.num(ak.firsts(EVENTS)), 0).tolist()


@pytest.mark.parametrize(
    ("jets", "message"),
    [
        (np.asarray(JETS.p4), "not ndarray; use Jets.from_p4"),
        ("jets.npz", "jetjax.load for a file"),
        (EVENTS.px, "each a record with pt, eta and phi"),
        (ak.Array({"px": LISTS.px, "py": LISTS.py, "pz": LISTS.pz[:, 1:]}), "differ in length"),
        (ak.with_field(LISTS, 0.1, "rawFactor"), "they are jets and not constituents"),
        (EVENTS[["px", "py"]], "and pz, eta"),
        (
            ak.with_field(EVENTS, ak.mask(EVENTS.pz, EVENTS.pz != EVENTS.pz[2, 1, 3]), "pz"),
            "event 2, jet 1, constituent 3: p4 is not finite",
        ),
    ],
)
def test_invalid_input_error_states_expected_type(jets, message):
    with pytest.raises(InputError, match=message):
        compute(sum_px, jets)
