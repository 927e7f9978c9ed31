"""Independent references: FastJet, and float64 NumPy code that imports nothing from jetjax."""

import awkward as ak
import fastjet
import numpy as np

ALGORITHMS = {
    "kt": fastjet.kt_algorithm,
    "ca": fastjet.cambridge_algorithm,
    "antikt": fastjet.antikt_algorithm,
}


def get_unpadded_momenta(jets):
    """Return each jet's four-momenta without padding, in float64."""
    return [np.asarray(p4, float)[mask] for p4, mask in zip(jets.p4, jets.mask, strict=True)]


def cluster_all_jets(jets, algorithm="kt"):
    """Return one `ClusterSequence` of all jets, with a radius so large that all merge fully."""
    flat = np.asarray(jets.p4, float)[jets.mask]
    records = ak.zip(dict(zip(("px", "py", "pz", "E"), np.ascontiguousarray(flat.T), strict=True)))
    definition = fastjet.JetDefinition(ALGORITHMS[algorithm], 999.0)
    return fastjet.ClusterSequence(ak.unflatten(records, jets.multiplicity), definition)


def is_ee_algorithm(algorithm):
    return isinstance(algorithm, tuple) or str(algorithm).startswith(("durham", "ee_"))


def cluster_one_jet(p4, algorithm, radius=999.0, scheme=fastjet.E_scheme):
    particles = [fastjet.PseudoJet(*row) for row in p4.tolist()]
    for index, particle in enumerate(particles):
        particle.set_user_index(index)
    if algorithm in ALGORITHMS:
        definition = fastjet.JetDefinition(ALGORITHMS[algorithm], radius, scheme)
    elif algorithm == "durham":
        definition = fastjet.JetDefinition0Param(fastjet.ee_kt_algorithm)
        definition.set_recombination_scheme(scheme)
    elif is_ee_algorithm(algorithm):
        power = {"ee_kt": 1, "ee_ca": 0, "ee_antikt": -1}.get(algorithm, algorithm[1])
        definition = fastjet.JetDefinition(fastjet.ee_genkt_algorithm, radius, float(power), scheme)
    else:
        definition = fastjet.JetDefinition(
            fastjet.genkt_algorithm, radius, float(algorithm), scheme
        )
    return fastjet.ClusterSequence(particles, definition)


def compute_njettiness(jets, orders, beta, axes="KT_Axes", measure="UnnormalizedMeasure", r0=1.0):
    taus = cluster_all_jets(jets).njettiness(measure, axes, njets=list(orders), beta=beta, R0=r0)
    return ak.to_numpy(taus)


def compute_pt_y_phi(p4):
    px, py, pz, energy = np.moveaxis(p4, -1, 0)
    pt = np.hypot(px, py)
    transverse_mass = np.sqrt(np.maximum(energy**2 - pz**2, pt**2))  # FastJet's rule for m^2 < 0
    return pt, np.sign(pz) * np.log((energy + abs(pz)) / transverse_mass), np.arctan2(py, px)


def compute_eta(p4):
    return np.arcsinh(p4[..., 2] / np.hypot(p4[..., 0], p4[..., 1]))


def wrap_angle(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def compute_mass(p4):
    return np.sqrt(max(0, p4[3] ** 2 - (p4[:3] ** 2).sum()))


def compute_image(p4, pixels, radius):
    pt, _, phi = compute_pt_y_phi(p4)
    x, y = compute_eta(p4), wrap_angle(phi - phi[pt.argmax()])
    x, y = (z - np.average(z, weights=pt) for z in (x, y))
    counts = np.histogram2d(x, y, pixels, [(-radius, radius)] * 2, weights=pt)[0]
    return counts / counts.sum()


def compute_one_pass_axes(p4, n):
    pt, y, phi = compute_pt_y_phi(p4)
    seeds = cluster_one_jet(p4, "kt")
    axes = np.array([(x.rap(), x.phi()) for x in seeds.exclusive_jets(n)])
    for _ in range(1000):
        offsets = np.stack(
            [y[:, None] - axes[:, 0], wrap_angle(phi[:, None] - axes[:, 1])], axis=-1
        )
        squared = (offsets**2).sum(axis=-1)
        weights = pt[:, None] / np.sqrt(squared + 1e-8) * (squared.argmin(1)[:, None] == range(n))
        steps = (weights[..., None] * offsets).sum(0) / np.maximum(weights.sum(0), 1e-300)[:, None]
        axes = axes + steps
        if np.hypot(*steps.T).mean() < 1e-4:
            break
    return axes


def compute_telescoping(p4, radius):
    (_, y, phi), (_, jet_y, jet_phi) = compute_pt_y_phi(p4), compute_pt_y_phi(p4.sum(axis=0))
    directions, subjets = [], []
    for n in (1, 2, 3):
        axes = compute_one_pass_axes(p4, n)
        distances = np.hypot(y[:, None] - axes[:, 0], wrap_angle(phi[:, None] - axes[:, 1]))
        entries = []
        for index, (axis_y, axis_phi) in enumerate(axes):
            is_nearest = distances.argmin(axis=1) == index
            sums = [
                p4[is_nearest & (distances[:, index] <= r)].sum(0)
                for r in np.linspace(0.1, 1, 4) * radius
            ]
            values = [x for total in sums for x in (np.hypot(*total[:2]), compute_mass(total))]
            entries.append((-values[-2], [axis_y - jet_y, wrap_angle(axis_phi - jet_phi)], values))
        for _, direction, values in sorted(entries):
            directions += direction
            subjets += values
    return np.array(directions + subjets)


def compute_spectral_emd(*momenta):
    """Integrate over the intervals in which both quantile functions are constant."""
    spectra = []
    for p4 in momenta:
        pt, y, phi = compute_pt_y_phi(p4 if len(p4) else np.array([[1.0, 0, 0, 1]]))
        angles = np.hypot(y[:, None] - y, wrap_angle(phi[:, None] - phi)).ravel()
        order = angles.argsort()
        cumulative = np.outer(pt, pt).ravel()[order].cumsum()
        spectra.append((angles[order], cumulative / cumulative[-1]))
    edges = np.unique(np.concatenate([[0], spectra[0][1], spectra[1][1]]))
    first, second = (angles[np.searchsorted(x, edges[1:])] for angles, x in spectra)
    return np.sqrt((np.diff(edges) * (first - second) ** 2).sum())
