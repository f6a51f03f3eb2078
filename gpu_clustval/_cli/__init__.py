"""The command-line interface. Each subcommand's module has `add_arguments` and `run`."""
