"""Writes reference.md from the docstrings. `make docs` runs it."""

import functools
import inspect
import re
import textwrap
from pathlib import Path

import rbjax as rb

PAGE = Path(__file__).with_suffix(".md")
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", re.M)


def format_docstring(item):
    def format_section(match):
        body = re.sub(r"\n +", " ", textwrap.dedent(match[2]))
        if match[1] == "Returns":
            return f"Returns: {body}"
        heading = "Raises:\n\n" * (match[1] == "Raises")
        return heading + re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.M)

    return SECTION.sub(format_section, inspect.cleandoc(item.__doc__ or ""))


def format_signature(item):
    if isinstance(item, property | functools.cached_property):
        return ""
    try:
        parameters = inspect.signature(item).parameters.values()
    except ValueError:
        return ""
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(unannotated))


def generate_entries(name, item):
    has_public_constructor = (
        not inspect.isclass(item) or "Args:" in item.__doc__ or is_setting(item)
    )
    yield f"### `{name}{format_signature(item) * has_public_constructor}`"
    yield format_docstring(item)
    for label, member in vars(item).items() if inspect.isclass(item) else ():
        is_documented = inspect.isfunction(member) or isinstance(member, property | classmethod)
        member = getattr(item, label, None) if is_documented else None
        if is_documented and member.__doc__ and (label == "__call__" or not label.startswith("_")):
            yield f"**`{name}.{label}{format_signature(member)}`**"
            yield format_docstring(member)


def is_setting(cls):
    return issubclass(cls, rb.Loss | rb.regression.Estimator | rb.regression.LRSE | rb.Method)


def build_page():
    parts, visited = ["# Reference", "`make docs` builds this page from the docstrings."], set()
    modules = {
        "rb": (rb, rb.__all__),
        "rb.studies": (rb.studies, rb.studies.__all__),
        "rb.regression": (rb.regression, rb.regression.__all__),
        "rb.elicit": (rb.elicit, ["beta", "gamma", "normal"]),
        "rb.sklearn": (rb.sklearn, ["RelativeBeliefClassifier"]),
    }
    for title, (module, names) in modules.items():
        parts.append(f"## `{title}`")
        for name in sorted(names, key=str.lower):
            item = getattr(module, name)
            if not inspect.ismodule(item) and item not in visited:
                visited.add(item)
                parts += generate_entries(name, item)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page())
