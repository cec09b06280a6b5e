"""Turns a formula into the columns of a design, on the driver.

Formulaic parses it, and chooses the contrasts. The code inside a term is read as a syntax tree, of
which only arithmetic is accepted, so nothing that a user wrote is ever evaluated as Python.
"""

import ast
import re
from collections.abc import Sequence
from typing import Any

import attrs

from fedra.data.views import Scalar
from fedra.errors import DataError
from fedra.stats import libraries
from fedra.stats.cases import Cases
from fedra.stats.programs.expressions import FUNCTIONS, Design, Expression, constant, product

INTERCEPT = "Intercept"
_OPERATORS = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "pow",
    ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal",
    ast.Gt: "greater", ast.GtE: "greater_equal",
}  # fmt: skip
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
_CODED = re.compile(r"f(\d+)(?:\[(T\.)?(\d+)\])?")


@attrs.frozen
class _Factor:
    """One variable of a term, under the name that results have for it.

    Attributes:
        column: The column, if the factor is just that, and so may be categorical.
        is_categorical: Whether the formula says so, with C().
        is_truth: Whether it is a comparison, which is a category with the levels False and True.
    """

    name: str
    expression: Expression
    column: str | None = None
    is_categorical: bool = False
    reference: Scalar | None = None
    levels: tuple[Scalar, ...] | None = None
    is_truth: bool = False


class Formula:
    """A parsed formula.

    Attributes:
        columns: The columns that it uses. An expression refers to one by its position here.
        outcome: What is left of the tilde, if there is one.
    """

    def __init__(self, text: str) -> None:
        self.columns: list[str] = []
        self._numbers: list[str] = []
        self._factors: dict[str, _Factor] = {}
        left, right = _sides_of(text)
        self.outcome: Expression | None = None
        if left is not None:
            if (
                len(left) != 1
                or len(left[0]) != 1
                or (only := self._factor(left[0][0])).is_categorical
            ):
                raise DataError(f"The formula {text!r} should have one number left of the ~.")
            self.outcome, self.outcome_name = only.expression, only.name
            self._numbers += filter(None, [only.column])
        self.has_intercept = [] in right
        self._terms = [[self._factor(each).name for each in term] for term in right if term]

    def number(self, column: str) -> Expression:
        """A further column that the model uses as numbers, such as its weights."""
        self._numbers.append(column)
        return self._column(column)

    def design(self, cases: Cases, *, has_intercept: bool) -> tuple[list[str], Design]:
        """The names and the expressions of the columns. It finds the levels of the categories."""
        factors = [self._factors[name] for name in dict.fromkeys(sum(self._terms, []))]  # noqa: RUF017
        levels = [self._levels_of(factor, cases) for factor in factors]
        plain = (f.column for f, own in zip(factors, levels, strict=True) if own is None)
        cases.require_numbers([*self._numbers, *filter(None, plain)])
        names, columns = [], []
        for coded in self._coded_columns(factors, levels, has_intercept):
            labels, parts = [], []
            for index, is_contrast, position in _CODED.findall(coded):
                factor, own = factors[int(index)], levels[int(index)]
                if own is None:
                    labels.append(factor.name)
                    parts.append(factor.expression)
                else:
                    labels.append(f"{factor.name}[{is_contrast}{own[int(position)]}]")
                    parts.append(Expression("equal", (factor.expression, constant(int(position)))))
            names.append(":".join(labels) or INTERCEPT)
            columns.append(product(parts))
        return names, Design(len(self.columns), tuple(columns))

    def _levels_of(self, factor: _Factor, cases: Cases) -> dict[int, Scalar] | None:
        """The level of each code, with the reference first, or None if the factor is numbers."""
        if factor.is_truth:
            return {0: False, 1: True}
        column = factor.column
        if column is None or not (factor.is_categorical or cases.holds_categories(column)):
            return None
        found = cases.categories(column, is_asked=factor.is_categorical, levels=factor.levels)
        if len(found) < 2:
            raise DataError(f"Column {column!r} has only one level in these rows. Leave it out.")
        first = 0 if factor.reference is None else found.position_of(factor.reference, column)
        return {first: found.levels[first]} | dict(enumerate(found.levels))

    def _coded_columns(
        self, factors: Sequence[_Factor], levels: Sequence[Any], has_intercept: bool
    ) -> list[str]:
        """Formulaic's names for the columns, in which the factors are f0, f1 and so on."""
        if not (has_intercept or self._terms):
            return []
        pandas = libraries.pandas()
        codes = {factor.name: f"f{index}" for index, factor in enumerate(factors)}
        one_row = {
            code: [0.0] if own is None else pandas.Categorical([0], categories=list(own))
            for code, own in zip(codes.values(), levels, strict=True)
        }
        terms = [":".join(map(codes.__getitem__, term)) for term in self._terms]
        formula = libraries.formulaic().Formula(" + ".join([str(int(has_intercept)), *terms]))
        return list(formula.get_model_matrix(pandas.DataFrame(one_row, index=[0])).columns)

    def _factor(self, parsed: Any) -> _Factor:
        name = parsed.expr
        if name not in self._factors:
            if parsed.eval_method.value == "lookup":
                self._factors[name] = _Factor(name, self._column(name), name)
            else:
                self._factors[name] = self._factor_of_code(name)
        return self._factors[name]

    def _factor_of_code(self, code: str) -> _Factor:
        try:
            tree = ast.parse(_QUOTED.sub(lambda m: m[1] or f"Q({m[2]!r})", code), mode="eval").body
            match tree:
                case ast.Call(ast.Name("C"), [first, *others], keywords) if _name_in(first):
                    column = str(_name_in(first))
                    options = _options_of_categories(others, keywords)
                    return _Factor(code, self._column(column), column, True, **options)
                case ast.Call() if column_in_quotes := _name_in(tree):
                    return _Factor(code, self._column(column_in_quotes), column_in_quotes)
            return _Factor(code, self._expression(tree), is_truth=_is_truth(tree))
        except DataError:
            raise
        except (SyntaxError, ValueError, TypeError, OverflowError):
            raise DataError(
                f"A formula cannot have {code}. It can have columns, C(column), I(arithmetic), "
                f"and the functions {', '.join(FUNCTIONS)}. For anything else, derive() a column."
            ) from None

    def _expression(self, tree: ast.expr) -> Expression:
        match tree:
            case _ if column := _name_in(tree):
                return self.number(column)
            case ast.Constant(int() | float() as value):
                return constant(value)
            case ast.UnaryOp(ast.USub(), operand):
                return Expression("negative", (self._expression(operand),))
            case ast.BinOp(left, ast.Add(), right) if _is_truth(left) and _is_truth(right):
                raise DataError(
                    f"In a formula, {ast.unparse(tree)} could be a count as in R, or mean 'or' as "
                    "in statsmodels. For the count, write 1 * before the first comparison. For "
                    "'or', test whether that count is above 0."
                )
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                operands = self._expression(left), self._expression(right)
                return Expression(_OPERATORS.get(type(operator), ""), operands)
            case ast.Call(ast.Name("I"), [operand], []):
                return self._expression(operand)
            case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), [operand], []):
                if name in FUNCTIONS:
                    return Expression(name, (self._expression(operand),))
        raise ValueError("This is not arithmetic.")

    def _column(self, name: str) -> Expression:
        if name not in self.columns:
            self.columns.append(name)
        return Expression("column", value=self.columns.index(name))


def _sides_of(text: str) -> tuple[list[list[Any]] | None, list[list[Any]]]:
    """The factors of each term on either side of the tilde. The intercept has none."""
    formulaic = libraries.formulaic()
    if not isinstance(text, str):
        raise DataError(f"A formula is text, such as 'y ~ age + C(grade)', not {text!r:.80}.")
    try:
        parsed = formulaic.Formula(text)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise DataError(
            f"{text!r} is not a formula. Name each column, and put one with spaces or signs in "
            "its name between backticks.",
            detail=str(error).partition("\n")[0],
        ) from None

    def terms_of(side: Any) -> list[list[Any]]:
        if not isinstance(side, formulaic.SimpleFormula):
            raise DataError(f"The formula {text!r} has several parts. Write it without |.")
        terms = [[each for each in term.factors if each.expr != "1"] for term in side]
        if any(each.eval_method.value == "literal" for term in terms for each in term):
            raise DataError(f"The formula {text!r} has a number as a factor. Put it inside I().")
        return terms

    if hasattr(parsed, "lhs"):
        return terms_of(parsed.lhs), terms_of(parsed.rhs)
    return None, terms_of(parsed)


def _name_in(tree: ast.expr) -> str | None:
    """The column that some code names. R's names, such as `body.mass`, may have points in them."""
    match tree:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str() as name)], []):
            return name
        case ast.Attribute(ast.Name() | ast.Attribute()):
            return ast.unparse(tree)
    return None


def _is_truth(tree: ast.expr) -> bool:
    """Whether NumPy would give truth values for some code, and so statsmodels a category."""
    match tree:
        case ast.Call(ast.Name("I"), [operand], []):
            return _is_truth(operand)
        case ast.BinOp(left, ast.Mult(), right):
            return _is_truth(left) and _is_truth(right)
    return isinstance(tree, ast.Compare)


def _options_of_categories(
    arguments: Sequence[ast.expr], keywords: Sequence[ast.keyword]
) -> dict[str, Any]:
    """What follows the column in C(): `Treatment(reference)`, and `levels=[...]`."""
    options: dict[str, Any] = {}
    for name, tree in [*((None, x) for x in arguments), *((k.arg, k.value) for k in keywords)]:
        match tree:
            case _ if name == "levels":
                options["levels"] = tuple(ast.literal_eval(tree))
            case ast.Call(function, [level], []) | ast.Call(
                function, [], [ast.keyword(_, level)]
            ) if ast.unparse(function) in ("Treatment", "contr.treatment"):
                options["reference"] = ast.literal_eval(level)
            case _:
                raise ValueError("Only treatment contrasts are known.")
    return options
