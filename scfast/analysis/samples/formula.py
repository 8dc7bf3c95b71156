"""Design formulas. formulaic parses them, and no part of one is ever evaluated as code."""

import re
from typing import NamedTuple

from scfast.errors import InputError

_CATEGORICAL_CALL = re.compile(r"C\((?:`([^`]+)`|([^\W\d][\w.]*))\)")
_SYNTAX_HINT = (
    'Write it as "~ donor + condition", with backticks around a name that has spaces or symbols, '
    "and C(name) for numbers that are categories."
)


class Variable(NamedTuple):
    name: str
    is_categorical: bool = False  # if False, the column's values decide


Term = tuple[Variable, ...]  # several variables are an interaction


def _parse_terms(design: str) -> list[Term]:
    from formulaic import Formula, SimpleFormula  # slow to import
    from formulaic.errors import FormulaicError

    try:
        formula = Formula(design)
    except (FormulaicError, SyntaxError, ValueError, TypeError, IndexError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"design {design!r} is not a formula: {reason}. {_SYNTAX_HINT}") from None
    if not isinstance(formula, SimpleFormula):
        raise InputError(f"design {design!r} must have one side and no '|'. {_SYNTAX_HINT}")
    terms = []
    for term in formula:
        variables = []
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                variables.append(Variable(factor.expr))
            elif call := _CATEGORICAL_CALL.fullmatch(factor.expr):
                variables.append(Variable(call[1] or call[2], is_categorical=True))
            elif factor.eval_method.value != "literal":
                raise InputError(
                    f"design may only name columns of obs, not compute {factor.expr!r}. Add its "
                    f"values to obs as a column. {_SYNTAX_HINT}"
                )
        if variables:
            terms.append(tuple(variables))
    return terms


def parse_covariate_terms(design: str | None, groupby: str) -> list[Term]:
    """The terms of `design` other than `groupby`, which must be a term, and in no other."""
    if design is None:
        return []
    if not isinstance(design, str):
        raise InputError(f"design must be a string, not {design!r}. {_SYNTAX_HINT}")
    terms = _parse_terms(design)
    group_terms = [term for term in terms if any(v.name.lower() == groupby.lower() for v in term)]
    if not group_terms:
        raise InputError(f"design {design!r} lacks groupby, {groupby!r}. {_SYNTAX_HINT}")
    if max(map(len, group_terms)) > 1:
        raise InputError(
            f"design {design!r} has an interaction with {groupby!r}, which then has no single fold "
            "change. To test it for each value of another column, name that column with --within "
            "(within=)."
        )
    return [term for term in terms if term not in group_terms]
