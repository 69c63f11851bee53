"""From a model's name to its folder. The hub client reads its own variables: token, endpoint, offline."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from triptych.checkpoints.checkpoint import Checkpoint, StoredTensor
from triptych.core.errors import StartupError

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]


def open_checkpoint(model: str, revision: str | None = None, cache: str | None = None) -> Checkpoint:
    """Downloads the small files only. A folder is used as it is, without the network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return Checkpoint(folder.resolve())
    if folder.exists():
        raise StartupError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")):
        raise StartupError(f"there is no folder {model}")
    # Imported here so that a start from a folder does not pay for the client.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    # A snapshot draws its bars even when all is cached, and leaves them open.
    with (
        _explained(model, revision),
        nullcontext() if are_progress_bars_disabled() else disable_progress_bars(),
    ):
        snapshot = snapshot_download(
            model, revision=revision, cache_dir=cache, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"
        )
    checkpoint = Checkpoint(Path(snapshot), model)
    checkpoint.read_absent = functools.partial(_read_remote_header, model, checkpoint.folder)
    return checkpoint


def missing_weight_files(checkpoint: Checkpoint) -> list[str]:
    """The files that are still to be downloaded."""
    return [
        name
        for name in checkpoint.weight_files
        if checkpoint.hub_name and not (checkpoint.folder / name).exists()
    ]


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Shows progress."""
    for name in missing_weight_files(checkpoint):
        from huggingface_hub import hf_hub_download

        model, folder = str(checkpoint.hub_name), checkpoint.folder
        logger.info("downloading %s of %s", name, model)
        # By commit, so that a moving branch cannot mix versions; on this thread, so that Ctrl-C stops it.
        with _explained(model, None):
            hf_hub_download(model, name, revision=folder.name, cache_dir=folder.parents[2])
        # The file's own header is the one that counts.
        vars(checkpoint).pop("tensors", None)


def _read_remote_header(model: str, folder: Path, file: str) -> dict[str, StoredTensor]:
    from huggingface_hub import parse_safetensors_file_metadata

    with _explained(model, None):
        tensors = parse_safetensors_file_metadata(model, file, revision=folder.name).tensors
    return {
        name: StoredTensor(
            folder / file, name, each.dtype, tuple(each.shape), 0, each.data_offsets[1] - each.data_offsets[0]
        )
        for name, each in tensors.items()
    }


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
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
    except Exception as error:  # The client passes on its HTTP library's errors too.
        problem = f"the download failed ({' '.join(str(error).split())})"
    raise StartupError(f"cannot load {model}{f' at the revision {revision}' if revision else ''}: {problem}")
