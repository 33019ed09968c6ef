"""Writes logs that TensorBoard shows. Writing them does not need TensorBoard."""

from __future__ import annotations

import json
import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _summaries
from ._files import EventFile, field, png
from ._graph import graph_of

__all__ = ["SummaryWriter"]


class SummaryWriter:
    """Writes events to a folder, by default a new one under `runs`.

    Each event reaches its file at once, which is sooner than `max_queue` and `flush_secs` ask.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.log_dir = os.fspath(log_dir or default)
        self._suffix = filename_suffix
        self._files: dict[str, EventFile] = {}
        self._projector_config = ""
        events = self._file("")
        if purge_step is not None:  # A session that starts at a step hides the later events of earlier ones.
            events.write(field(7, field(1, 1)), purge_step)

    def _file(self, run: str) -> EventFile:
        if run not in self._files:
            self._files[run] = EventFile(os.path.join(self.log_dir, run), self._suffix)
        return self._files[run]

    def _add(self, tag: str, value: bytes, step: Any, walltime: float | None, run: str = "") -> None:
        self._file(run).write(field(5, field(1, field(1, tag) + value)), step, walltime)

    def get_logdir(self) -> str:
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        self._add(tag, _summaries.scalar(scalar_value, new_style, double_precision), global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            run = f"{main_tag.replace('/', '_')}_{tag}"
            self._add(main_tag, _summaries.scalar(value), global_step, walltime, run)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        self._add(tag, _summaries.histogram(values, bins, max_bins), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        self._add(tag, _summaries.image(img_tensor, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: int | None = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Adds one or a list of Matplotlib's figures, as an image."""
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        images = []
        for one in figure if isinstance(figure, list) else [figure]:
            canvas: Any = FigureCanvasAgg(one)
            canvas.draw()
            images.append(_summaries.as_array(canvas.buffer_rgba())[..., :3])
            if close:
                pyplot.close(one)
        self.add_images(tag, images, global_step, walltime, "NHWC")

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        self._add(tag, _summaries.audio(snd_tensor, sample_rate), global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        self._add(f"{tag}/text_summary", _summaries.text(text_string), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._add(
            tag, _summaries.pr_curve(labels, predictions, num_thresholds, weights), global_step, walltime
        )

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        run = run_name or str(time.time())
        for tag, value in _summaries.hparams(
            hparam_dict, list(metric_dict), hparam_domain_discrete or {}
        ).items():
            self._add(tag, value, global_step, None, run)
        for tag, metric in metric_dict.items():
            self._add(tag, _summaries.scalar(metric), global_step, None, run)

    def add_graph(self, model: Any, input_to_model: Any = None) -> None:
        """Calls the model, and adds the operators that gradients would pass through, grouped by module."""
        self._file("").write(field(4, graph_of(model, input_to_model)))

    def add_embedding(
        self,
        mat: Any,
        metadata: Sequence[Any] | None = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        points = _summaries.as_array(mat)
        if points.ndim != 2 or any(x is not None and len(x) != len(points) for x in (metadata, label_img)):
            raise ValueError(
                "`mat` must be a matrix, with one label and one image for each row if any are given"
            )
        step = f"{global_step or 0:05}"
        folder = step + "/" + "".join(f"%{ord(c):02x}" if c in "%/\\" else c for c in tag)
        Path(self.log_dir, folder).mkdir(parents=True, exist_ok=True)

        def write(name: str, contents: bytes) -> str:
            Path(self.log_dir, folder, name).write_bytes(contents)
            return json.dumps(f"{folder}/{name}", ensure_ascii=False)

        def table(rows: Any) -> bytes:
            return "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()

        entry = f"tensor_name: {json.dumps(f'{tag}:{step}', ensure_ascii=False)}"
        entry += f" tensor_path: {write('tensors.tsv', table(points))}"
        if metadata is not None:
            rows = [metadata_header, *metadata] if metadata_header else [[label] for label in metadata]
            entry += f" metadata_path: {write('metadata.tsv', table(rows))}"
        if label_img is not None:
            images = _summaries.as_array(label_img)
            side = math.isqrt(len(images) - 1) + 1
            padded = [*images, *[images[0] * 0] * (side * side - len(images))]
            sprite = write("sprite.png", png(_summaries.pixels(padded, "NCHW", side)))
            entry += (
                f" sprite {{ image_path: {sprite} single_image_dim: [{images.shape[3]}, {images.shape[2]}] }}"
            )
        self._projector_config += f"embeddings {{ {entry} }}\n"
        Path(self.log_dir, "projector_config.pbtxt").write_text(self._projector_config, encoding="utf-8")

    def flush(self) -> None:
        """Has nothing to do, because no event waits to be written."""

    def close(self) -> None:
        """Ends the present files. Later events go to new ones."""
        self._files.clear()

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
