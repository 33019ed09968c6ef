"""What the export command is asked for, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass, field

# All but the last are the tasks of the text library. With "tensors", a file holds the network alone.
TASKS = (
    "embedding",
    "reranking",
    "text-classification",
    "token-classification",
    "text-generation",
    "text2text-generation",
    "speech-to-text",
    "ctc",
    "object-detection",
    "tensors",
)


@dataclass(frozen=True)
class Options:
    """The command's options. With no task, the task follows from the model."""

    task: str | None = None
    num_labels: int | None = None
    pretrained: bool = True
    token_types: bool = False
    inference_only: bool = False

    @property
    def only_inference(self) -> str:
        """Why the program will refuse training, or "" if it will not."""
        return "the model was exported with --inference-only" if self.inference_only else ""


@dataclass
class Report:
    """What an export wrote. `notes` say what the file will refuse, and why its execution is a slower one."""

    library: str
    task: str = "tensors"
    execution: str = ""
    notes: list[str] = field(default_factory=list)
