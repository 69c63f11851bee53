"""The full chaos run: PYTHONPATH=tests python benchmarks/chaos.py"""

import json
import tempfile
from pathlib import Path

from support import chaos, models, voxtral

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        vision, hearing = models.save_tiny_idefics3(Path(folder, "a")), voxtral.save_tiny(Path(folder, "b"))
        print(json.dumps(chaos.run(vision, hearing, "openai/whisper-tiny", count=1000, interval=5)))
