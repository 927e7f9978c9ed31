"""Render the API reference from the docstrings of the public names."""

import inspect
import re
import textwrap
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from flax import nnx

import jetjax

INTRODUCTION = """# API reference

This page lists jetjax's public names. Any other name may change between releases. `make docs`
generates the page from the docstrings, whose examples run as tests.

| Module | Contents |
|---|---|
| [jetjax](#jetjax) | jets and samples, taggers, and a function for each command |
| [jetjax.features](#jetjaxfeatures) | substructure observables, grooming and the inputs of nets |
| [jetjax.nets](#jetjaxnets) | the architectures, as Flax NNX modules |
| [jetjax.metrics](#jetjaxmetrics) | figures of merit, on NumPy arrays |
| [jetjax.losses](#jetjaxlosses) | loss terms for your own training loop |
| [jetjax.augment](#jetjaxaugment) | random transformations of jets, for training |
| [jetjax.plots](#jetjaxplots) | the plots of the reports |
| [jetjax.kinematics](#jetjaxkinematics) | functions of four-momenta |

In a shape, `*batch` stands for any number of leading axes that index the jets, and `slots` for the
padded length: the size of the constituent axis, padding included.
"""

# A module's public names are its `__all__`, unless they are listed here.
PUBLIC_NAMES = {
    "jetjax.kinematics": (
        "delta_phi delta_r delta_r_squared eta mass mass_of_sum p4_from_ptetaphim phi pt rapidity "
        "safe_divide safe_sqrt"
    ),
}
PUBLIC_MEMBERS = {
    "Comparison": "jets taggers cuts",
    "Jets": (
        "batch_shape slots multiplicity fields total_p4 pt rapidity eta phi mass "
        "from_p4 from_ptetaphim from_awkward to_awkward shifted where map_constituents"
    ),
    "Run": "tagger metrics history test_scores average_images",
    "Sample": "jets sizes fields concatenate replace padded in_memory columns",
    "TrainedTagger": (
        "__call__ logit of_class predict_auxiliary working_points apply_working_points"
    ),
}
MODULES = {
    "jetjax": jetjax,
    "jetjax.features": jetjax.features,
    "jetjax.nets": jetjax.nets,
    "jetjax.metrics": jetjax.metrics,
    "jetjax.losses": jetjax.losses,
    "jetjax.augment": jetjax.augment,
    "jetjax.plots": jetjax.plots,
    "jetjax.kinematics": jetjax.kinematics,
}
MAX_HEADING_LENGTH = 72
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?: {4}.*\n?)+)", re.MULTILINE)


class Item(NamedTuple):
    """One entry of an `Args`, `Attributes` or `Raises` section."""

    names: list[str]
    description: str


def iterate_exports(module_name):
    """Yield the name and value of each public function and class of a module."""
    module = MODULES[module_name]
    names = PUBLIC_NAMES[module_name].split() if module_name in PUBLIC_NAMES else module.__all__
    for name in sorted(names, key=str.lower):
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            yield name, value


def get_members(name, value):
    """Return the public methods and properties of the export `name`, by member name."""
    return {member: getattr(value, member) for member in PUBLIC_MEMBERS.get(name, "").split()}


def is_property(member):
    return isinstance(member, property | cached_property)


def get_parameters(value):
    """Return the parameters of a function or constructor, without `self` or annotations."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    if inspect.isclass(value) and issubclass(value, nnx.Module):
        value = value.__init__  # Flax's metaclass hides the constructor's signature
    parameters = inspect.signature(value).parameters.values()
    return [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]


def get_sections(value):
    """Return the body of each section of a docstring, such as `Args`, by title."""
    return dict(_SECTION_PATTERN.findall(inspect.getdoc(value) or ""))


def parse_items(section_body):
    """Parse lines of the form `name, other: description`, with indented continuation lines."""
    items = []
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section_body).strip()):
        names, _, description = " ".join(entry.split()).partition(":")
        items.append(Item([name.strip(" *") for name in names.split(",")], description.strip()))
    return items


def escape_markdown(text):
    """Escape the characters that Markdown would interpret, except within code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"[*<~]|\b_|_\b|(?<=\])\(", r"\\\g<0>", part) for part in parts[::2]]
    return "".join(parts)


def format_call(name, parameters):
    text = str(inspect.Signature(parameters)).replace(repr(nnx.relu), "relu")
    text = re.sub(r"<built-in method [^>]*>|<factory>|<function <lambda> at 0x\w+>", "...", text)
    return name + re.sub(r"<function (\S+?)(\.<locals>\S*)? at 0x\w+>", r"\1", text)


def render_heading(name, value, level):
    """Render the signature as a heading. A long one is abbreviated, and follows in full."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{level} `{name}`"
    parameters = get_parameters(value)
    call = format_call(name, parameters)
    if len(call) <= MAX_HEADING_LENGTH:
        return f"{level} `{call}`"
    required_names = [
        x.name for x in parameters if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD
    ]
    abbreviation = ", ".join([*required_names[:3], "..."])
    full_call = textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)
    return f"{level} `{name}({abbreviation})`\n\n```text\n{full_call}\n```"


def render_list(title, items):
    lines = []
    for item in items:
        names = ", ".join(f"`{name}`" for name in item.names)
        description = escape_markdown(item.description)
        lines.append(f"- {names}: {description}" if description else f"- {names}")
    return f"**{title}:**\n\n" + "\n".join(lines)


def render_paragraphs(text):
    """Yield the Markdown blocks of docstring text outside the sections."""

    def get_language(paragraph):
        if paragraph.startswith(">>>"):
            return "pycon"
        return "text" if paragraph.startswith("    ") else None

    paragraphs = [x.strip("\n") for x in text.split("\n\n") if x.strip()]
    for language, group in groupby(paragraphs, get_language):
        block = "\n\n".join(group)
        if language:
            yield f"```{language}\n{textwrap.dedent(block)}\n```"
        else:
            yield escape_markdown(block)


def render_docstring(value):
    """Yield the Markdown blocks of a Google-style docstring."""
    text, *remainder = _SECTION_PATTERN.split(inspect.getdoc(value) or "")
    yield from render_paragraphs(text)
    for title, body, text in zip(remainder[::3], remainder[1::3], remainder[2::3], strict=True):
        if title == "Returns":
            yield f"**Returns:** {escape_markdown(' '.join(body.split()))}"
        else:
            yield render_list(title, parse_items(body))
        yield from render_paragraphs(text)


def render_export(name, value):
    """Yield the Markdown blocks of a function, or of a class and its public members."""
    yield render_heading(name, value, "###")
    yield from render_docstring(value)
    members = get_members(name, value)
    properties = [
        Item([member_name], " ".join((member.__doc__ or "").split()))
        for member_name, member in members.items()
        if is_property(member)
    ]
    if properties:
        yield render_list("Properties", properties)
    for member_name, member in members.items():
        if not is_property(member):
            yield render_heading(f"{name}.{member_name}", member, "####")
            yield from render_docstring(member)


def render_api_page():
    blocks = [INTRODUCTION.strip()]
    for module_name, module in MODULES.items():
        blocks.append(f"## {module_name}")
        if module is not jetjax:  # the package's own docstring is for its developers
            blocks += render_docstring(module)
        for name, value in iterate_exports(module_name):
            blocks += render_export(name, value)
    return "\n\n".join(blocks) + "\n"
