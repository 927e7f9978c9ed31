"""Ablate the design options of the two-particle network, using only the validation loss."""

from same_jets import TASK
from study import Study

OPTIONS = ("logs", "symmetric", "sums", "deep")
# The options that each design enables.
DESIGNS = {
    "none": (),
    **{option: (option,) for option in OPTIONS},
    "all but deep": OPTIONS[:3],
    "all": OPTIONS,
}

if __name__ == "__main__":
    study, _ = Study.from_command_line(__doc__)
    splits = study.load_splits(TASK)
    if not study.is_smoke:
        # A quarter of the jets. Other validation jets replace the test split, which stays unseen.
        validation = splits["val"]
        splits = {"data": splits["data"][::4], "val": validation[::4], "test": validation[2::4]}
    for name in ["all"] if study.is_smoke else DESIGNS:
        flags = {option: option in DESIGNS[name] for option in OPTIONS}
        run = study.train_tagger(TASK, "2pcnn-plus", f"design, {name}", epochs=3, **splits, **flags)
        loss = round(min(epoch.validation_loss for epoch in run.history), 4)
        study.write_rows("pair_design", [{"task": TASK, "tagger": name, "validation_loss": loss}])
