"""The `fdg` command. Each subcommand imports what it needs when it runs, so help is instant."""

import click

from ..version import __version__
from . import ablate, augment, datasets, demo, doctor, evaluate, export, fit, methods, predict, settings, train
from .common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Image domain generalization: train on some visual domains, work on an unseen one.

    Start with: fdg demo. For your own images: fdg fit FOLDER
    """


for _module in (ablate, augment, datasets, demo, doctor, evaluate, export, fit, methods, predict, settings, train):
    main.add_command(_module.command)
