"""A command group that imports a command's module only when that command is invoked."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_group


@dataclass(frozen=True)
class LazyCommand:
    name: str
    # The "module:attribute" of a command function or a `typer.Typer`; or the commands of a subgroup.
    target: "str | Sequence[LazyCommand]"
    help: str
    # Called when the command is invoked, before `target` is imported.
    before_import: Callable[[], object] | None = None


class LazyGroup(TyperGroup):
    """Lists a placeholder for each of `lazy_commands`, and replaces it with the real command on demand."""

    lazy_commands: ClassVar[Sequence[LazyCommand]] = ()

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._unloaded_commands = {command.name: command for command in self.lazy_commands}
        for command in self.lazy_commands:
            self.add_command(TyperCommand(command.name, help=command.help))

    # Click's types are Any here, because recent versions of Typer vendor Click privately.
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        command = self._unloaded_commands.get(args[0])
        if command is not None:
            if command.before_import is not None:
                command.before_import()
            self._load_command(command)
        return super().resolve_command(ctx, args)

    def load_all_commands(self) -> None:
        """Import every command, in subgroups too."""
        for lazy_command in list(self._unloaded_commands.values()):
            self._load_command(lazy_command)
        for command in self.commands.values():
            if isinstance(command, LazyGroup):
                command.load_all_commands()

    def _load_command(self, command: LazyCommand) -> None:
        if isinstance(command.target, str):
            target = pkgutil.resolve_name(command.target)
        else:
            target = create_lazy_app(command.target, command.help)
        parent = typer.Typer()
        if isinstance(target, typer.Typer):
            parent.add_typer(target, name=command.name, help=command.help)
        else:
            parent.command(command.name, help=command.help)(target)
        self.add_command(get_group(parent).commands[command.name])
        del self._unloaded_commands[command.name]


def create_lazy_app(commands: Sequence[LazyCommand], help: str) -> typer.Typer:
    """Return an application with `commands`, whose `--help` imports none of them."""

    # Typer instantiates the group itself, and offers no way to pass it arguments.
    class ApplicationGroup(LazyGroup):
        lazy_commands = commands

    return typer.Typer(
        cls=ApplicationGroup,
        help=help,
        # Typer builds a group only if it has a callback or registered commands.
        callback=lambda: None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )


def load_command_tree(app: typer.Typer) -> TyperGroup:
    """Return the root group of `app` with all commands imported, for documentation and tests."""
    group = get_group(app)
    if isinstance(group, LazyGroup):
        group.load_all_commands()
    return group
