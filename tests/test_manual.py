"""Run the manual's examples on smaller samples, and check its links and generated pages."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

import jetjax
from docs.build import render_pages
from jetjax.simulation.recipe import load_recipe
from tests.commands import call_cli

ROOT = Path(__file__).parents[1]
# The first study comes first, because the other pages read its stores and runs.
PAGES = [ROOT / "docs/first-study.md", ROOT / "README.md"]
PAGES += sorted(set(ROOT.glob("docs/*.md")) - set(PAGES))

# A sample of 100 jets supports only high mistag rates, and one `--flat-in` variable.
COMMAND_REPLACEMENTS = {
    "--jets 5000": "--jets 100 --workers 1",
    "--mistag 0.01": "--mistag 0.2",
    "--mistag 0.05": "--mistag 0.4",
    " --flat-in jet_pt": "",
    " --figures": "",
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def read_anchors(page):
    """Return the anchor of each heading in `page`, as GitHub derives it."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def reduce_workload(command_line):
    """Return `command_line` with fewer jets and epochs."""
    for original, replacement in COMMAND_REPLACEMENTS.items():
        command_line = command_line.replace(original, replacement)
    if command_line.startswith("jetjax train"):
        command_line += " --epochs 2"
    return command_line


def write_toml_example(page_name, directory):
    """Write the only TOML block of the page `page_name` to `directory`, and return its path."""
    (text,) = read_code_blocks(ROOT / "docs" / page_name, "toml")
    path = directory / "example.toml"
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.slow
def test_shell_and_python_examples_run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        for command_line in "".join(read_code_blocks(page, "sh")).splitlines():
            arguments = shlex.split(reduce_workload(command_line))[1:]
            exit_status, _, stderr = call_cli(capsys, *arguments)
            assert exit_status == 0, (arguments, stderr)
        if page.name == "coffea.md":  # tests/test_coffea.py runs it, where coffea is installed
            continue
        source = "".join(read_code_blocks(page, "python"))
        exec(compile(source, page, "exec"), {"__name__": "example"})
    assert jetjax.Run("runs/rings").metrics["jets"] > 20


def test_settings_example_is_valid(tmp_path):
    assert jetjax.read_settings(write_toml_example("training.md", tmp_path))["m"] == 5


def test_recipe_example_is_valid(tmp_path):
    assert load_recipe(write_toml_example("simulation.md", tmp_path)).jets.match == (23,)


def test_dataset_config_example_fails_only_on_missing_files(tmp_path):
    with pytest.raises(jetjax.InputError, match=r"ntuples/\*\.root: no file matches"):
        jetjax.load(write_toml_example("data.md", tmp_path))


def test_generated_pages_are_up_to_date():
    for path, expected_text in render_pages():
        assert path.read_text(encoding="utf-8") == expected_text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in read_anchors(target), link


def test_citation_and_changelog_have_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"version: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
