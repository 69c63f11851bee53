"""The names of a served model's inputs and tasks, as `/v1/models` and the commands use them."""

from triptych.v1.inference_pb2 import MODALITY_TEXT, GetModelResponse, Modality, Task


def task_names(model: GetModelResponse) -> list[str]:
    """Returns those of "generate", "transcribe", "embed" and "score" that a model does."""
    if not model.tasks:
        # An older tokenizer names no task.
        return ["generate" if MODALITY_TEXT in model.modalities else "transcribe"]
    return [Task.Name(task).removeprefix("TASK_").lower() for task in model.tasks]


def input_names(model: GetModelResponse) -> list[str]:
    """Returns those of "text", "image", "audio", "video" and "file" that a model takes."""
    names = [Modality.Name(modality).removeprefix("MODALITY_").lower() for modality in model.modalities]
    # A model without a tower is given a document's text.
    return [*names, "file"] if "generate" in task_names(model) else names
