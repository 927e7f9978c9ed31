"""`load_tagger`: load the trained tagger of a run."""

from jetjax._runtime.files import PathLike
from jetjax._runtime.progress import log
from jetjax.runs.run import open_run
from jetjax.runs.run_data import load_test_source
from jetjax.taggers import Tagger
from jetjax.taggers.trained import TrainedTagger


def load_tagger(run: PathLike, tagger: Tagger | str | None = None) -> TrainedTagger:
    """Load the trained tagger of a run.

    Args:
        run: a run directory, or the name of a published model.
        tagger: the custom `Tagger` that the run was trained with, or the "MODULE:NAME" to import
            it from, since code is never saved. It must reproduce the features and scores that the
            run stored for a few jets.

    Returns:
        A pure function from `Jets` to scores.
    """
    opened = open_run(run, tagger)
    if tagger and opened.record.format_version == 1:
        sample = load_test_source(opened)
        if sample is None or not opened.check_on_test_jets(sample):
            log.warning(
                "%s: has no probe jets and its data is missing; `tagger` is unverified", run
            )
    return opened.tagger
