"""The API reference documents every public function, and renders docstrings as Markdown."""

import inspect

import pytest

from docs import api_page


def iterate_callables(module_name):
    """Yield the name and value of each function, class and method that the page shows."""
    for name, value in api_page.iterate_exports(module_name):
        yield name, value
        for member_name, member in api_page.get_members(name, value).items():
            if not api_page.is_property(member):
                yield f"{name}.{member_name}", member


def list_undocumented(value):
    """Return the parameters that the docstring omits, and "Returns" if it omits the result."""
    sections = api_page.get_sections(value)
    documented_names = set()
    for title in sections.keys() & {"Args", "Attributes"}:
        for item in api_page.parse_items(sections[title]):
            if item.description:
                documented_names.update(item.names)
    missing = [x.name for x in api_page.get_parameters(value) if x.name not in documented_names]
    if not inspect.isclass(value):
        has_result = inspect.signature(value).return_annotation is not None
        if has_result and "Returns" not in sections:
            missing.append("Returns")
    return missing


def scale_momenta(p4, factor, offset=0.0, **options):
    """Scale momenta of shape (*batch, 4), as `factor * p4`.

        p' = factor p

    Args:
        p4: four-momenta,
            in GeV.
        factor, options: the scale.

    >>> scale_momenta(1, 2)
    2
    """
    return factor * p4


@pytest.mark.parametrize("module_name", api_page.MODULES)
def test_every_function_documents_its_parameters_and_result(module_name):
    failures = [
        f"{module_name}.{name}: {', '.join(missing)}"
        for name, value in iterate_callables(module_name)
        if (missing := list_undocumented(value))
    ]
    assert not failures, "undocumented:\n" + "\n".join(failures)


def test_missing_parameter_and_result_are_detected():
    assert list_undocumented(scale_momenta) == ["offset", "Returns"]


def test_docstring_is_rendered_as_markdown():
    assert list(api_page.render_export("scale_momenta", scale_momenta)) == [
        "### `scale_momenta(p4, factor, offset=0.0, **options)`",
        r"Scale momenta of shape (\*batch, 4), as `factor * p4`.",
        "```text\np' = factor p\n```",
        "**Args:**\n\n- `p4`: four-momenta, in GeV.\n- `factor`, `options`: the scale.",
        "```pycon\n>>> scale_momenta(1, 2)\n2\n```",
    ]
