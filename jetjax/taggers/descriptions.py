"""Definitions shared by the taggers' input descriptions, which a net-only export embeds."""

from jetjax.features.jetclass import Variable

JET = "The jet is the sum of its constituents' four-momenta, in GeV, and azimuths wrap at pi."
RELATIVE_COORDINATES = (
    f"{JET} z is a constituent's pT divided by the jet's, d_eta and d_phi are its pseudorapidity "
    "and azimuth minus the jet's, and dR^2 = d_eta^2 + d_phi^2. Every value is 0 in the padding."
)
TRACKS = (
    "the charge, and asinh(v / 0.1 mm) / 5 for v = vx cos(phi) + vy sin(phi), "
    "vy cos(phi) - vx sin(phi) and vz, where (vx, vy, vz) is the vertex and phi is the jet's"
)
CLOUD = (
    "z, d_eta and d_phi of each constituent, by decreasing pT, after a rotation by at most pi / 2 "
    "that aligns d_eta with the direction that maximizes the sum of z |cos(angle to it)|"
)
KT_AXES = (
    "the N exclusive subjets of the kT algorithm, with E-scheme recombination and no beam "
    "distance; distances dR are in rapidity and azimuth"
)
JETCLASS_VARIABLES = (
    f"{JET} pt_log and e_log are ln pT and ln E, and logptrel and logerel are those "
    "minus the jet's. deta and dphi are relative to the jet axis, with deta multiplied by the sign "
    "of the jet's eta, and deltaR is their norm. d0 and dz are the tanh of d0val and dzval; these "
    "and their errors are in mm, and 0 for neutral particles. A hadron is any particle other than "
    "a photon, an electron or a muon. Every value is 0 in the padding."
)


def describe_variables(variables: tuple[Variable, ...]) -> str:
    """Return the formula of each of JetClass's `variables`."""
    return "JetClass's " + ", ".join(
        f"clip(({x.name} - {x.centre}) * {x.scale}, {x.low}, {x.high})" for x in variables
    )
