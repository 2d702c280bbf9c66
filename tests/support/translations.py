"""Extracts the translatable messages from trapd's Python source and templates.

Babel's own extractors miss nested calls, calls in f-strings, and `_.ngettext` in templates.
"""

import ast
from pathlib import Path

from jinja2 import Environment, nodes

import trapd

SOURCE_DIRECTORY = Path(trapd.__file__).parent
# The number of leading arguments of each function that are messages.
MESSAGE_ARGUMENT_COUNTS = {"_": 1, "gettext_noop": 1, "LocalizedError": 1, "ngettext": 2}


def extract_messages():
    """Return each msgid once, in source order. A plural message is a (singular, plural) tuple."""
    messages = []
    for function_name, arguments in (*_find_python_calls(), *_find_template_calls()):
        texts = arguments[: MESSAGE_ARGUMENT_COUNTS.get(function_name, 0)]
        if texts and all(isinstance(text, str) for text in texts):
            messages.append(texts[0] if len(texts) == 1 else tuple(texts))
    return list(dict.fromkeys(messages))


def _find_python_calls():
    """Yield each call's function name and arguments, with None for an argument that is not a literal."""
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                yield name, [value.value if isinstance(value, ast.Constant) else None for value in node.args]


def _find_template_calls():
    for path in sorted(SOURCE_DIRECTORY.rglob("*.html")):
        template = Environment().parse(path.read_text(encoding="utf-8"))
        for call in template.find_all(nodes.Call):
            name = getattr(call.node, "name", None) or getattr(call.node, "attr", None)
            yield (
                name,
                [value.value if isinstance(value, nodes.Const) else None for value in call.args],
            )
