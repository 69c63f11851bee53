"""Resolves a model name to a checkpoint folder, downloading from the Hugging Face Hub where needed.

huggingface_hub reads its own environment variables (token, endpoint, offline mode). It is imported inside
functions, so that starting from a local folder does not pay for the import.
"""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from triptych.checkpoints.checkpoint import Checkpoint, StoredTensor
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

_CONFIG_AND_TOKENIZER_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]


def open_checkpoint(model: str, revision: str | None = None, cache_dir: str | None = None) -> Checkpoint:
    """Opens a local folder without using the network, or downloads all but the weights of a hub model."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint(folder.resolve())
    if folder.exists():
        raise StartupError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")):
        raise StartupError(f"there is no folder {model}")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    # snapshot_download draws progress bars even when everything is cached, and never closes them.
    no_progress_bars = nullcontext() if are_progress_bars_disabled() else disable_progress_bars()
    with _translate_hub_errors(model, revision), no_progress_bars:
        snapshot = snapshot_download(
            model,
            revision=revision,
            cache_dir=cache_dir,
            allow_patterns=_CONFIG_AND_TOKENIZER_FILES,
            ignore_patterns="*/*",
        )
    checkpoint = Checkpoint(Path(snapshot), repo_id=model)
    checkpoint.fetch_remote_header = functools.partial(_fetch_remote_header, model, checkpoint.folder)
    return checkpoint


def missing_weight_files(checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the weight files that are still to be downloaded. A local folder has none."""
    missing = [name for name in checkpoint.weight_files if not (checkpoint.folder / name).exists()]
    return missing if checkpoint.repo_id else []


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Downloads a hub checkpoint's missing weight files, showing progress bars."""
    for filename in missing_weight_files(checkpoint):
        from huggingface_hub import hf_hub_download

        repo_id = str(checkpoint.repo_id)
        # A snapshot's folder is <cache_dir>/<repository>/snapshots/<commit>.
        commit = checkpoint.folder.name
        cache_dir = checkpoint.folder.parents[2]
        logger.info("downloading %s of %s", filename, repo_id)
        # Naming the commit keeps a moving branch from mixing versions.
        # The download runs on this thread, so that Ctrl-C stops it.
        with _translate_hub_errors(repo_id):
            hf_hub_download(repo_id, filename, revision=commit, cache_dir=cache_dir)
        # The downloaded file's own header replaces the one that was fetched from the hub.
        checkpoint.clear_cached_headers()


def _fetch_remote_header(repo_id: str, snapshot: Path, filename: str) -> dict[str, StoredTensor]:
    """Fetches only the header of a safetensors file on the hub. Every tensor's `start` is left as 0."""
    from huggingface_hub import parse_safetensors_file_metadata

    with _translate_hub_errors(repo_id):
        metadata = parse_safetensors_file_metadata(repo_id, filename, revision=snapshot.name)
    tensors = {}
    for name, entry in metadata.tensors.items():
        start, end = entry.data_offsets
        tensors[name] = StoredTensor(
            file=snapshot / filename,
            name=name,
            dtype=entry.dtype,
            shape=tuple(entry.shape),
            offset=0,
            nbytes=end - start,
        )
    return tensors


@contextmanager
def _translate_hub_errors(model: str, revision: str | None = None) -> Iterator[None]:
    """Turns any error of the hub client in the block into a `StartupError` that says what to do."""
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.HFValidationError:
        problem = "it is neither a folder nor a hub name such as owner/model"
    except errors.GatedRepoError:
        problem = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = "there is no such revision"
    except errors.RepositoryNotFoundError:
        problem = "no such folder or hub model; check the name, or set HF_TOKEN if it is private"
    except errors.RemoteEntryNotFoundError:
        problem = "its weights are not on the hub in the safetensors format"
    except errors.LocalEntryNotFoundError as error:
        cause = str(error.__cause__ or "HF_HUB_OFFLINE is set").strip().splitlines()[0]
        problem = f"it is not cached, and the hub did not give it; check the name and the network ({cause})"
    except Exception as error:  # The client also lets its HTTP library's errors through.
        cause = " ".join(str(error).split())
        problem = f"the download failed ({cause})"
    at_revision = f" at the revision {revision}" if revision else ""
    raise StartupError(f"cannot load {model}{at_revision}: {problem}")
