"""The `stillhouse` command. Each subcommand imports what it needs when it runs, so that `--help` starts quickly."""

import atexit
import gc
import sys

import typer

from stillhouse.cli import bundle, drift, evaluate, explain, predict, project, serve
from stillhouse.errors import exit_on_user_error
from stillhouse.installation import require_full_install
from stillhouse.pipeline.process_settings import limit_thread_spinning, raise_gc_threshold

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (project, predict, evaluate, drift, explain, serve, bundle):
    app.add_typer(commands.app)


@app.callback()
def check_installation(context: typer.Context) -> None:
    """Distil a large image classifier into a small one, and put it to work."""
    project_commands = [command.name for command in (*project.app.registered_commands, *bundle.app.registered_commands)]
    if context.invoked_subcommand in project_commands:
        require_full_install(f"`stillhouse {context.invoked_subcommand}`")


def skip_final_collection() -> None:
    """The garbage collection at exit would take a fifth of the time of one prediction."""
    if "torch" not in sys.modules:  # triton reports its uncollected objects as leaks
        gc.freeze()


def main() -> None:
    limit_thread_spinning()
    raise_gc_threshold()
    atexit.register(skip_final_collection)
    with exit_on_user_error():
        app()
