"""The serving benchmark behind `triptych bench`.

`benchmark` runs it: `workloads` generates the requests, `load_generator` decides when each is sent,
`backends` sends it, and `metrics` computes throughput and latencies.
"""
