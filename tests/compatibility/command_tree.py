"""Describes a Typer application's command line as JSON values."""

from trapd.cli.lazy_group import load_command_tree


def describe_app(app):
    """Return the options and positional arguments of each command, keyed by its path ("" is the root)."""
    return dict(_walk_commands(load_command_tree(app), ""))


def _walk_commands(command, path):
    options = {}
    arguments = []
    for parameter in command.params:
        description = {"required": parameter.required, "nargs": parameter.nargs}
        if parameter.param_type_name == "argument":
            arguments.append({"name": parameter.name, **description})
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                options[flag] = {**description, "is_flag": parameter.is_flag, "multiple": parameter.multiple}
    yield path, {"options": options, "arguments": arguments}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _walk_commands(subcommand, f"{path} {name}".strip())
