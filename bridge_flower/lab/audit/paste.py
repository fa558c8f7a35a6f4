"""The change to an app's source that puts a rule in front of its strategy."""

import ast
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bridge_flower.tasks.app.project import Project

_LEGACY_HOLDERS = ("ServerAppComponents", "ServerApp", "LegacyContext")
_SIMPLE = (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Edit:
    """At `line`, counted from 1, the lines `remove` give way to the lines `add`."""

    file: str | None
    """Within the app's folder. It is None, like `line`, where the place could not be found."""
    line: int | None
    remove: list[str]
    add: list[str]
    following: list[str]
    """The line that comes next, by which to recognise the place."""


@dataclass(frozen=True)
class _Place:
    file: Path
    lines: list[str]
    scope: ast.AST
    statement: ast.stmt
    expression: ast.expr
    """The strategy, or the rule by which it already screens."""
    is_rule: bool


def edit_for(project: Project, rule: str, is_legacy: bool, is_screened: bool) -> Edit:
    """`rule` is code, such as `rules.Median(b=2)`. An app that screens has its rule replaced."""
    places = _places(project, is_legacy, is_screened)
    if len(places) != 1:
        wrapping = f"strategy = Screened(strategy, {rule})"
        return Edit(None, None, [], [*_imports(is_legacy, "rules"), wrapping], [])
    [place] = places
    file, first = place.file.relative_to(project.folder).as_posix(), place.statement.lineno
    indent = place.lines[first - 1][: place.statement.col_offset]
    # An import inside a function would hide the app's own `rules` from all of that function.
    module = "bridge_rules" if _uses_elsewhere(place, "rules") else "rules"
    rule = rule.replace("rules.", f"{module}.")
    alias = "rules" if module == "rules" else f"rules as {module}"
    imports = [f"from bridge_flower import {alias}"] if is_screened else _imports(is_legacy, alias)
    add = [indent + line for line in imports]

    expression = place.expression
    if not is_screened and isinstance(expression, ast.Name) and _binds(place.scope, expression.id):
        add.append(f"{indent}{expression.id} = Screened({expression.id}, {rule})")
        return Edit(file, first, [], add, [place.lines[first - 1]])
    before, code, after = _split(place)
    changed = before + (rule if is_screened else f"Screened({code}, {rule})") + after
    return Edit(file, first, (before + code + after).split("\n"), add + changed.split("\n"), [])


def _imports(is_legacy: bool, rules: str) -> list[str]:
    if is_legacy:
        return [f"from bridge_flower import {rules}", "from bridge_flower.legacy import Screened"]
    return [f"from bridge_flower import Screened, {rules}"]


def _places(project: Project, is_legacy: bool, is_screened: bool) -> list[_Place]:
    """Look in the ServerApp's own module, and in the others only if it has nothing."""
    module = project.folder.joinpath(*project.server_app.partition(":")[0].split("."))
    own = [module.with_suffix(".py"), module / "__init__.py"]
    for files in (own, project.sources()):
        found = [place for file in files for place in _places_in(file, is_legacy, is_screened)]
        if found:
            return found if all(map(_can_edit, found)) else []
    return []


def _places_in(file: Path, is_legacy: bool, is_screened: bool) -> Iterator[_Place]:
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as opened:
        text = opened.read()
        for call, statement, scope in _calls(tree := ast.parse(text), None, tree):
            expression = _rule_in(call) if is_screened else _strategy_in(call, is_legacy)
            if expression:
                yield _Place(file, text.split("\n"), scope, statement, expression, is_screened)


def _calls(
    node: ast.AST, statement: ast.stmt | None, scope: ast.AST
) -> Iterator[tuple[ast.Call, ast.stmt, ast.AST]]:
    """Yield each call, with its statement and the function or module that holds it."""
    if isinstance(node, ast.Call) and statement:
        yield node, statement, scope
    for child in ast.iter_child_nodes(node):
        yield from _calls(
            child,
            child if isinstance(child, ast.stmt) else statement,
            node if isinstance(node, _FUNCTIONS) else scope,
        )


def _strategy_in(call: ast.Call, is_legacy: bool) -> ast.expr | None:
    if is_legacy:
        name = _name(call)
        # Flower ignores the strategy of the components where they have a server.
        is_holder = name in _LEGACY_HOLDERS and not _keyword(call, "server")
        is_server = name.endswith("Server") or _keyword(call, "client_manager")
        is_made = is_server and name not in (*_LEGACY_HOLDERS, "__init__")
        return _keyword(call, "strategy") if is_holder or is_made else None
    # A strategy's `start` takes a grid and a model, where a thread's or a timer's takes nothing.
    has_arguments = len(call.args) + len(call.keywords) >= 2
    if isinstance(call.func, ast.Attribute) and call.func.attr == "start" and has_arguments:
        # A `start` of the app's own may call that of its base class, in either of two ways.
        is_base = ast.unparse(call.func.value).startswith("super(")
        is_base |= any(ast.unparse(first) == "self" for first in call.args[:1])
        return None if is_base else call.func.value
    return None


def _rule_in(call: ast.Call) -> ast.expr | None:
    if _name(call) == "Screened" and len(call.args) > 1:
        return call.args[1]
    return _keyword(call, "rule") if _name(call) in ("Screened", "ScreenedFedAvg") else None


def _name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _can_edit(place: _Place) -> bool:
    """Say whether lines can go before the statement, as they cannot in `if x: start(...)`."""
    statement = place.statement
    before = place.lines[statement.lineno - 1].encode()[: statement.col_offset]
    return isinstance(statement, _SIMPLE) and not before.strip()


def _binds(scope: ast.AST, name: str) -> bool:
    """Say whether a scope assigns a name. If not, an assignment would hide the outer one."""
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        for node in ast.walk(scope)
    )


def _uses_elsewhere(place: _Place, name: str) -> bool:
    """Say whether the file uses a name, other than in a rule that is about to be replaced."""
    node = place.expression
    replaced = range(node.lineno, (node.end_lineno or 0) + 1) if place.is_rule else ()
    return any(
        isinstance(each, ast.Name) and each.id == name and each.lineno not in replaced
        for each in ast.walk(ast.parse("\n".join(place.lines)))
    )


def _split(place: _Place) -> tuple[str, str, str]:
    """Return the statement's lines up to the expression's last: before, of, and after it."""
    node, first = place.expression, place.statement.lineno
    lines = [line.encode() for line in place.lines[first - 1 : node.end_lineno]]
    text = b"\n".join(lines)  # a column counts bytes
    start = sum(len(line) + 1 for line in lines[: node.lineno - first]) + node.col_offset
    end = len(text) - len(lines[-1]) + (node.end_col_offset or 0)
    return text[:start].decode(), text[start:end].decode(), text[end:].decode()
