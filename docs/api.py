"""Writes api.md from the source of the public names: python docs/api.py"""

import ast
import textwrap
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "accel_trainer"
INTRODUCTION = """# API reference

Generated from the docstrings by `python docs/api.py`. Import every name from the package itself, as in
`from accel_trainer import fit`. [own-task.md](own-task.md) shows them in use, and [flags.md](flags.md) lists the
fields of `Config` and its sections.
"""
#: Each section of the page, with the modules or folders whose names it has. A name goes to the first that fits.
SECTIONS = {
    "Writing a task": ("task", "data", "machine"),
    "Training and loading": ("api.own_model", "api.load", "cli", "loop"),
    "Settings": ("config",),
    "Errors": ("errors",),
    "Files, text and pictures": ("io", "common", "hf"),
    "Large and compiled models": ("api", "runtime"),
}
#: These lead the page.
MOST_USED = (
    "fit",
    "load",
    "Stepper",
    "run",
    "train",
    "parse",
    "Task",
    "Config",
    "Loss",
    "Progress",
    "Evaluator",
    "UsageError",
)
#: The classes that Task is made of, by their modules.
PARTS_OF_TASK = ("training", "optimizing", "storing", "reporting", "serving")


def page() -> str:
    modules = {line.names[0].name: line.module for line in ast.parse((PACKAGE / "__init__.pyi").read_text()).body}
    entries = defaultdict(list, {"Most used": [entry(modules.pop(name), name) for name in MOST_USED]})
    for name, module in modules.items():
        section = next(title for title, starts in SECTIONS.items() if module.startswith(starts))
        entries[section].append(entry(module, name))
    titles = [title for title in ("Most used", *SECTIONS) if entries[title]]
    return INTRODUCTION + "".join(f"\n## {title}\n\n" + "\n".join(entries[title]) for title in titles)


def definition(module: str, name: str) -> tuple[ast.stmt, list[str]]:
    """The statement that defines it, and the lines of its file."""
    path = PACKAGE / module.replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    return [node for node in ast.parse(source).body if name_of(node) == name][-1], source.splitlines()


def entry(module: str, name: str) -> str:
    node, lines = definition(module, name)
    if isinstance(node, ast.FunctionDef):
        return f"### {name}\n\n{code(signature(node, lines))}{prose(node)}"
    if not isinstance(node, ast.ClassDef):
        return f"### {name}\n\n{code(with_comments(node, lines))}"

    parts = [definition(f"task.{part}", part.title()) for part in PARTS_OF_TASK] if name == "Task" else [(node, lines)]
    members = [(member, source) for part, source in parts for member in part.body if is_public(member)]
    bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases and name != "Task" else ""
    declaration = [f"class {name}{bases}:"]
    if module != "config.schema":  # Their fields are the flags.
        for member, source in members:
            if isinstance(member, ast.AnnAssign):
                declaration += with_comments(member, source)
    text = f"### {name}\n\n{code(declaration)}{prose(node)}"
    for member, source in members:
        if isinstance(member, ast.FunctionDef):
            text += f"\n#### {name}.{member.name}\n\n{code(signature(member, source))}{prose(member)}"
    return text


def name_of(node: ast.stmt) -> str:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    if isinstance(node, ast.AnnAssign):
        return ast.unparse(node.target)
    return getattr(node, "name", "")


def is_public(node: ast.stmt) -> bool:
    return name_of(node) == "__init__" or not name_of(node).startswith("_")


def signature(function: ast.FunctionDef, lines: list[str]) -> list[str]:
    first = min(node.lineno for node in [function, *function.decorator_list])
    above_the_body = lines[first - 1 : function.body[0].lineno - 1] or [lines[first - 1]]
    return textwrap.dedent("\n".join(above_the_body)).splitlines()


def with_comments(node: ast.stmt, lines: list[str]) -> list[str]:
    """Its source, with the `#:` lines above it."""
    first = node.lineno - 1
    while lines[first - 1].lstrip().startswith("#:"):
        first -= 1
    return lines[first : node.end_lineno]


def code(lines: list[str]) -> str:
    return "```text\n" + "\n".join(lines) + "\n```\n"


def prose(node: ast.ClassDef | ast.FunctionDef) -> str:
    docstring = ast.get_docstring(node)
    return f"\n{docstring}\n" if docstring else ""


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page())
