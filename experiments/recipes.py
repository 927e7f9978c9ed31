"""Compare training recipes for each particle-level tagger, using only the validation loss."""

from same_jets import TASK
from study import REDUCED_OPTIONS, Study

COSINE = {"schedule": "cosine", "learning_rate": 3e-3, "weight_decay": 0.1}
RECIPES = {
    "constant": {"schedule": "constant", "learning_rate": 1e-3, "weight_decay": 0.0},
    "cosine": COSINE,
    "cosine, rotated": COSINE | {"augment": "rotate"},
    "cosine, Muon": COSINE | {"optimizer": "muon"},
}
TAGGERS = "lgatr", "pfn", "efn", "transformer", "part", "particlenet"

if __name__ == "__main__":
    study, names = Study.from_command_line(__doc__, TAGGERS)
    splits = study.load_splits(TASK)
    if not study.is_smoke:
        # A tenth of the jets. Other validation jets replace the test split, which stays unseen.
        validation = splits["val"]
        splits = {"data": splits["data"][::10], "val": validation[::8], "test": validation[4::200]}
    for name in ["pfn"] if study.is_smoke else names:
        for recipe, settings in RECIPES.items():
            settings = {"epochs": 3} | splits | settings | REDUCED_OPTIONS.get(name, {})
            run = study.train_tagger(TASK, name, f"recipe, {name}, {recipe}", **settings)
            loss = round(min(epoch.validation_loss for epoch in run.history), 4)
            study.write_rows("recipes", [{"task": recipe, "tagger": name, "validation_loss": loss}])
