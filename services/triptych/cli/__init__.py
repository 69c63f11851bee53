"""The `triptych` command. Each service is imported only by the command that runs it."""
