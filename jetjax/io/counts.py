"""Descriptions of a store's counts: of events, of omitted particles, and of each cut's jets."""

from collections.abc import Mapping

from jetjax.io.sources import UNSTORED

HOLES = "holes"
MITIGATED = "mitigated"
NO_TRUTH = "no_truth"
NO_HARD_PARTON = "no_hard_parton"

_DESCRIPTIONS = {
    "events": "events read",
    "jets": "jets written",
    "empty": "events without a jet",
    "failed": "more that Pythia failed to shower",
    "invisible": "invisible stable particles left out",
    HOLES: "holes (status -1) left out and not subtracted",
    MITIGATED: "particles removed as pile-up",
    NO_TRUTH: "events without a truth particle to match",
    NO_HARD_PARTON: "events without a parton of status 3 or 23",
    UNSTORED: "jets skipped whose constituents are not all stored",
}
# In order of application. Any key that is not in `_DESCRIPTIONS` counts the jets of a cut.
_CUTS = ("pt_min", "pt_max", "eta_max", "match", "whole_decay", "veto", "leading", "class")


def format_counts(counts: Mapping[str, int]) -> str:
    """Return the totals, and then the number of jets that each cut removed, as one line."""
    totals = [
        f"{counts.get(key, 0)} {description}"
        for key, description in _DESCRIPTIONS.items()
        if counts.get(key) or key == "jets" or (key == MITIGATED and key in counts)
    ]
    cuts = [f"{count} cut by {key}" for key, count in counts.items() if key not in _DESCRIPTIONS]
    return ", ".join(totals + cuts)


def explain_empty_store(counts: Mapping[str, int]) -> str:
    """Return why a store has no jets, as a clause that names the cut that removed the last ones."""
    last_cut = next((cut for cut in reversed(_CUTS) if counts.get(cut)), None)
    if last_cut == "match" and counts.get(NO_HARD_PARTON, 0) == counts.get("events"):
        return (
            "no parton has status 3 or 23, which marks the hard process for `match` (Herwig gives "
            "every parton status 11); omit `match`, and select the jets with `leading`"
        )
    if last_cut == "match" and counts.get(NO_TRUTH, 0) == counts.get("events"):
        return "no event has a truth particle with a signed PDG id in `match`"
    if last_cut == "class":
        return "no jet is of a class in `signal` or `background`"
    if last_cut:
        return f"no jet passed the cut `{last_cut}`"
    if counts.get(UNSTORED):
        return "no jet has all its constituents stored"
    if counts.get("events"):
        return "the events have no stored jets, or no visible particles with nonzero pT"
    return "its input had no jets"
