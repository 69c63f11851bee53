import pytest
import yaml

from support import scripted_model
from support.models import SMOLVLM
from support.processes import Serve


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """The scripted model as `agent` and SmolVLM as `vision`, with no flag for tools or reasoning."""
    folder = scripted_model.save(tmp_path_factory.mktemp("scripted"))
    vision = {"model": SMOLVLM, "served-model-name": "vision", "kv-cache-memory-bytes": "256MiB"}
    vision["mm-processor-kwargs"] = {"do_image_splitting": False}
    vision["override-generation-config"] = {"temperature": 0}
    agent = {"model": str(folder), "served-model-name": "agent", "kv-cache-memory-bytes": "16MiB"}
    (folder / "server.yaml").write_text(yaml.safe_dump({"models": [agent, vision]}))
    with Serve("--config", folder / "server.yaml") as server:
        yield server
