"""A small embedding model, in ONNX form, on the CPU."""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_FILES = ("tokenizer.json", "onnx/model.onnx")
# The start of a text says most about it, and time grows with length. Its words are still read to the end.
MOST_TOKENS = 64
# Small groups stay in the processor's cache, and need little padding.
_TEXTS_AT_ONCE = 8
_DAY = 86_400


class EmbeddingModel:
    def __init__(self, name: str, folder: Path) -> None:
        """`name` is a folder, from the job's, or a model on Hugging Face. Its libraries raise all sorts."""
        # Otherwise importing onnxruntime starts sending usage data to its maker.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        from tokenizers import Padding, Tokenizer, Truncation

        local = folder / Path(name).expanduser()
        tokenizer_file, model_file = (
            str(local / file) if local.is_dir() else _from_hub(name, file) for file in _FILES
        )
        tokenizer = Tokenizer.from_file(tokenizer_file)
        tokenizer.padding = Padding(pad_id=tokenizer.padding.pad_id if tokenizer.padding else 0)
        tokenizer.truncation = Truncation(MOST_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        # A core for each group of texts is faster than all the cores on one group.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model_file, options, ["CPUExecutionProvider"])

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """The mean of each text's token vectors."""
        # Texts of one length go together, so that little time is spent on padding.
        order = np.argsort([len(each) for each in self._tokenizer.encode_batch(texts, padding=None)])
        groups = itertools.batched((texts[index] for index in order.tolist()), _TEXTS_AT_ONCE, strict=False)
        with ThreadPoolExecutor(os.process_cpu_count()) as threads:
            vectors = np.concatenate(list(threads.map(self._embed_together, groups)))
        return vectors[np.argsort(order)]

    def _embed_together(self, texts: Sequence[str]) -> NDArray[np.float32]:
        encodings = self._tokenizer.encode_batch(texts)
        mask = np.array([each.attention_mask for each in encodings])
        given = {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(mask),
        }
        inputs = {each.name: given[each.name] for each in self._session.get_inputs()}
        weights = (mask / mask.sum(axis=1, keepdims=True).clip(min=1)).astype(np.float32)
        vectors: NDArray[np.float32] = np.einsum("rtd,rt->rd", self._session.run(None, inputs)[0], weights)
        return vectors


def _from_hub(name: str, file: str) -> str:
    """A file that has been downloaded is used as it is, so later runs need no network."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, file), str):
        return cached
    # A timeout of months, set to mean none, overflows in its HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)
    return str(hf_hub_download(name, file))
