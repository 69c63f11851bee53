"""A real Prometheus that scrapes one server."""

import contextlib
import json

import httpx

from support.processes import Command, free_port
from support.programs import require_program


@contextlib.contextmanager
def scraping(server, folder, **labels):
    """Scrapes twice a second, adding `labels`. Yields a function that returns the values of a query."""
    scrape_config = {
        "job_name": "triptych",
        "scrape_interval": "500ms",
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"], "labels": labels}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape_config]}))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--web.listen-address={address} --config.file=prometheus.yml --storage.tsdb.path=data"

    def query(expression):
        response = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
        return [float(series["value"][1]) for series in response.json()["data"]["result"]]

    with Command(*flags.split(), program=require_program("prometheus"), cwd=folder) as prometheus:
        prometheus.wait_for("ready to receive")
        yield query
