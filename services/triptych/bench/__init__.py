"""The load tool: `workloads` makes requests, `targets` sends them, `load` paces and `report` sums up."""
