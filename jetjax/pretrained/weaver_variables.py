"""Translation of the variables of weaver's data configs to expressions of jetjax's columns."""

import ast
import re
from collections.abc import Mapping

from jetjax.errors import InputError
from jetjax.expressions import MAX_LENGTH, parse_expression
from jetjax.features.jetclass import FORMULAS
from jetjax.features.named_columns import JETCLASS_PREFIX

_MAX_DEPTH = 20  # of definitions that refer to other definitions
_FOUR_MOMENTUM = "px", "py", "pz", "energy"
# Branches whose meaning is the same in every dataset. Any other is read from the extras.
_UNIVERSAL_BRANCHES = *_FOUR_MOMENTUM, "pt", "eta", "phi", "mass", "charge"
_JETCLASS_ALIASES = {"etarel": "deta", "phirel": "dphi"}  # weaver-benchmark's names
_JETCLASS_FORMULAS = {
    "hypot(px, py)": "pt",
    "log(pt)": "jetclass.pt_log",
    "log(energy)": "jetclass.e_log",
    "log(pt / jet_pt)": "jetclass.logptrel",
    "log(energy / jet_energy)": "jetclass.logerel",
    "hypot(jetclass.deta, jetclass.dphi)": "jetclass.deltaR",
    "tanh(jetclass.d0val)": "jetclass.d0",
    "tanh(jetclass.dzval)": "jetclass.dz",
}


class VariableTranslator(ast.NodeTransformer):
    """Translates the variables of one particle list.

    Args:
        definitions: the config's `new_variables`.
        prefix: the prefix of the list's branches, such as "pfcand_".
        collection: the collection that holds the list, or None for the constituents.
    """

    def __init__(
        self, definitions: Mapping[str, str | float], prefix: str, collection: str | None
    ) -> None:
        self._definitions = definitions
        self._prefix = prefix
        self._scope = f"{collection}." if collection else ""
        self._ancestors: list[str] = []
        self._translations: dict[str, str] = {}

    def translate_variable(self, name: str) -> str:
        """Return the expression for a branch, or for an entry of `new_variables`."""
        formula = str(self._definitions.get(name, name)).strip()
        if formula == name:
            return self._translate_branch(name)
        if name in self._ancestors or len(self._ancestors) > _MAX_DEPTH:
            raise InputError(f"{name!r} is circular, or nested over {_MAX_DEPTH} definitions deep")
        if name not in self._translations:
            self._ancestors.append(name)
            self._translations[name] = self._translate_formula(name, formula)
            self._ancestors.pop()
        return self._translations[name]

    def _translate_formula(self, name: str, formula: str) -> str:
        try:
            parse_expression(formula)  # rejects all but arithmetic, with the position
            tree = ast.parse(" ".join(formula.split()), mode="eval")
        except (InputError, SyntaxError) as error:
            raise InputError(f"the variable {name!r} is not supported: {error}") from error
        expression = ast.unparse(self.visit(tree))
        if len(expression) > MAX_LENGTH:
            raise InputError(f"{name!r} expands to more than {MAX_LENGTH} characters")
        return expression

    def _translate_branch(self, branch: str) -> str:
        if not branch.isidentifier():
            raise InputError(f"the variable {branch!r} is not the name of a branch")
        name = branch.removeprefix(self._prefix)
        if name == branch:  # a per-jet value
            return branch
        if name in _UNIVERSAL_BRANCHES and name not in FORMULAS:
            return self._scope + name
        if self._prefix == "part_" and not self._scope:
            name = _JETCLASS_ALIASES.get(name, name)
            if name in FORMULAS:
                return JETCLASS_PREFIX + name
        if name in _UNIVERSAL_BRANCHES:
            return self._scope + name
        return f"{self._scope}extras.{name if name.isidentifier() else f'`{name}`'}"

    def visit_Name(self, node: ast.Name) -> ast.expr:
        expression = self.translate_variable(node.id)
        is_name = re.fullmatch(r"[\w.`]+|\w+\([^()]*\)", expression)
        return ast.Name(expression if is_name else f"({expression})")

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return node  # a constant, such as np.pi

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = ast.unparse(node.func).rpartition(".")[2]
        call = ast.Call(ast.Name(function), list(map(self.visit, node.args)), node.keywords)
        text = ast.unparse(call)
        return ast.Name(_JETCLASS_FORMULAS.get(text, text))
