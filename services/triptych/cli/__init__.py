"""The `triptych` command. Heavy modules are imported inside the subcommand that needs them."""
