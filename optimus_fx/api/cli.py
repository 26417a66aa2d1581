"""The `optimus-fx` command: train a model, search for its best plans, or simulate a job."""

import argparse
import sys
from collections.abc import Sequence

from optimus_fx.api.commands import plan, simulate, train
from optimus_fx.errors import OptimusError

_COMMANDS = {"train": train, "plan": plan, "simulate": simulate}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="optimus-fx", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP)
        command.set_defaults(run=module.run)
        module.add_options(command)
    words = list(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(words, argparse.Namespace(words=words))
    try:
        return options.run(options) or 0
    except BrokenPipeError:  # as from `| head`
        return 0
    except (OptimusError, OSError) as error:
        print(f"optimus-fx: {error}", file=sys.stderr)
        return 2
