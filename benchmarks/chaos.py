"""Sends 1,000 mixed requests while stages are killed and paused, and prints the results as JSON.

PYTHONPATH=tests python benchmarks/chaos.py
"""

import json
import tempfile
from pathlib import Path

from support import chaos, models, voxtral


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = chaos.run(
            vision_model=models.save_tiny_idefics3(Path(folder, "idefics3")),
            voxtral_model=voxtral.save_tiny(Path(folder, "voxtral")),
            whisper_model="openai/whisper-tiny",
            num_requests=1000,
            fault_interval=5,
        )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
