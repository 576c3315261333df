"""The `tenon` command. Every module here but `main` is a subcommand, and has `add_parser(subparsers)`."""
