import ssl

import httpx
import openai
import pytest
import trustme
from transformers import AutoTokenizer

from support import models
from support.collector import EXPORT_PROMPTLY, TraceCollector
from support.processes import Serve, free_port
from support.templates import HERMES
from triptych.client import Client


class SecuredServe(Serve):
    """A `triptych serve` behind TLS and API keys. Its `openai` client sends a key, and `http` sends none."""

    api_key = "key-93ad1f"
    second_api_key = "key-70b2c4"

    def __init__(self, folder, *arguments, **options):
        self.ca_file = folder / "ca.pem"
        certificate_file = folder / "server.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate_file)
        self.health_port = free_port()
        self.grpc_health_port = free_port()

        flags = f"""
            --api-key {self.api_key} {self.second_api_key} --ssl-certfile {certificate_file}
            --health-port {self.health_port} --grpc-health-port {self.grpc_health_port}
        """
        super().__init__(folder, *flags.split(), *arguments, **options)
        self.ssl_context = ssl.create_default_context(cafile=self.ca_file)
        self.url = f"https://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, verify=self.ssl_context, timeout=60)
        self.openai = self.openai_with_key(self.api_key)

    def openai_with_key(self, api_key):
        http_client = openai.DefaultHttpxClient(verify=self.ssl_context)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=http_client
        )

    def client(self, model_index=0):
        return Client(self.grpc_address(model_index), api_key=self.api_key, ca_file=self.ca_file)

    def post(self, path, **body):
        """Posts a JSON body with a valid key."""
        headers = {"Authorization": f"Bearer {self.api_key}", "Content-Type": "application/json"}
        return self.http.post(path, headers=headers, **body)


@pytest.fixture(scope="package")
def collector():
    with TraceCollector() as collector:
        yield collector


@pytest.fixture(scope="package")
def server(collector, tmp_path_factory):
    """A tiny Llama that has Hermes' tool call tokens, served with most of the flags that operators set."""
    folder = models.save_tiny_llama(tmp_path_factory.mktemp("hermes-llama"), vocab_size=49160)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save_pretrained(folder)
    # The template is saved as a Windows editor would, with a byte order mark and CRLF.
    (folder / "hermes.txt").write_text(HERMES, encoding="utf-8-sig", newline="\r\n")

    flags = f"""
        --served-model-name model --root-path /llm --allowed-origins https://app.example
        --max-request-bytes 1MiB --max-queued-bytes 1MiB
        --chat-template {folder}/hermes.txt --enable-auto-tool-choice --tool-call-parser hermes
        --generation-config vllm --override-generation-config {{"temperature":0,"max_new_tokens":70}}
        --reasoning-parser qwen3 --strict-parameters --trust-remote-code -tp 1
        --log-level debug --otlp-traces-endpoint {collector.address}
    """
    with SecuredServe(folder, *flags.split(), env=EXPORT_PROMPTLY) as server:
        yield server
