"""Custom taggers as MODULE:NAME in commands and settings files, and options that are lists."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import jetjax
from jetjax import InputError
from jetjax.taggers.options import convert_options
from tests.commands import call_cli

MODULE_TEXT = """
from pathlib import Path

import jetjax
from tests.toys import stack_mass_and_pt

Path("imported").touch()


def define_tagger(widths: tuple[int, ...] = (8,)):
    return jetjax.Tagger(stack_mass_and_pt, lambda rngs: jetjax.nets.DenseNet(2, widths, rngs=rngs))


default_tagger = define_tagger()
"""


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path, toy_file):
    """Run a command in a directory with `my_nets.py`, as a new process would."""
    monkeypatch.chdir(tmp_path)
    Path("my_nets.py").write_text(MODULE_TEXT)

    def run_command(line):
        Path("imported").unlink(missing_ok=True)
        status, _, errors = call_cli(capsys, *line.format(toys=toy_file).split())
        sys.modules.pop("my_nets", None)
        return status, errors

    return run_command


@pytest.mark.slow
def test_every_command_imports_a_tagger_only_if_it_is_named(run_command, toy_file):
    train = "train my_nets:define_tagger {toys} --option widths=5,3 --epochs 1 --out run"
    assert run_command(train)[0] == 0
    assert jetjax.Run("run").record.tagger_import.name == "my_nets:define_tagger"
    for command in (
        "predict run {toys} --out scores.parquet",
        "calibrate run {toys} --mistag 0.3 --out calibrated",
        "compare run --data {toys} --out report",
        "explain run {toys} --jets 20 --out explanation",
        "export run --out tagger.onnx",
    ):
        status, errors = run_command(command)
        assert (status, Path("imported").exists()) == (1, False)
        assert "--tagger my_nets:define_tagger" in errors
        status, errors = run_command(f"{command} --tagger my_nets:define_tagger")
        assert (status, Path("imported").exists()) == (0, True), errors
    tagger = jetjax.load_tagger("run", "my_nets.py:define_tagger")
    assert [layer.out_features for layer in tagger.net.layers] == [5, 3, 2]
    expected = jetjax.compute(tagger.logit, jetjax.load(toy_file))
    assert_allclose(pq.read_table("scores.parquet")["logit"], expected, atol=1e-6)
    assert run_command("predict run {toys} --tagger my_nets:default_tagger --out x.csv")[0] == 1
    assert run_command("train --config run/settings.toml --out run") == (
        0,
        "run holds this run already; nothing to do\n",
    )


def test_settings_file_names_a_module_beside_it(run_command, toy_file):
    Path("study").mkdir()
    Path("my_nets.py").rename("study/my_nets.py")
    Path("study/train.toml").write_text(
        f'tagger = "my_nets:default_tagger"\ndata = "{toy_file}"\nepochs = 1\n'
    )
    jetjax.read_settings("study/train.toml")
    assert not Path("imported").exists()
    assert run_command("train --config study/train.toml --out run")[0] == 0
    assert run_command("train --config run/settings.toml --out run")[0] == 0
    status, errors = run_command("train nbody {toys} --init run --out other")
    assert (status, Path("imported").exists()) == (1, False)
    assert "a run of a custom tagger" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent:tagger", "no module 'absent'"),
        ("absent.py:tagger", "absent.py: no such file"),
        ("my_nets:absent", "does not define absent; its taggers are default_tagger"),
        ("my_nets:Path", "must be a Tagger or a function that returns one"),
        ("my_nets:", "must be MODULE:NAME"),
        ("my_nets:default_tagger --option widths=3", "has no option 'widths'"),
        ("my_nets:define_tagger --option widths=3,x", "option widths cannot be '3,x'"),
        ("my_nets:define_tagger --option epochs=3", "--epochs is a setting of train"),
    ],
)
def test_invalid_import_is_reported_in_one_line(run_command, arguments, message):
    status, errors = run_command(f"train {arguments} {{toys}} --out run")
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("hidden", "16,16", (16, 16)),
        ("hidden", "[16, 16]", (16, 16)),
        ("hidden", "16", (16,)),
        ("hidden", "[]", ()),
        ("convolutions", "[[8,8],[4]]", ((8, 8), (4,))),
        ("convolutions", "[8,8],[4]", ((8, 8), (4,))),
        ("convolutions", "[[8,8]]", ((8, 8),)),
        ("convolutions", "[8,8]", ((8, 8),)),
    ],
)
def test_list_option_is_parsed_from_text(option, text, expected):
    assert jetjax.named_tagger("particlenet", **{option: text}).options[option] == expected


def test_option_without_annotation_has_the_type_of_its_default():
    def define_tagger(rate=0.1, widths=(8,), label="a"):
        pass

    options = {"rate": "0.5", "widths": "4,2", "label": "b,c"}
    expected = {"rate": 0.5, "widths": (4, 2), "label": "b,c"}
    assert convert_options(define_tagger, "custom", options) == expected
    for text in ("[4,2", "4,,2", "4]"):
        with pytest.raises(InputError, match="option widths cannot be"):
            convert_options(define_tagger, "custom", {"widths": text})
