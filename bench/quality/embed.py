"""Create the benchmarks' embeddings: every Debian package description, encoded by MiniLM.

It needs a Debian system after `apt-get update`, and takes about two minutes on two cores.
"""

import argparse
import re
import subprocess

import numpy as np
from sklearn.cluster import KMeans

from bench.data import EMBEDDINGS_PATH

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 128


def read_package_index() -> list[tuple[str, ...]]:
    """Return each package's name, description and section, sorted by name."""
    stanzas = subprocess.check_output(["apt-cache", "dumpavail"], text=True).strip().split("\n\n")
    patterns = [
        re.compile(rf"^{field}$", re.M)
        for field in ("Package: (.*)", "Description: (.*)", r"Section: (?:.*/)?(.*)")
    ]
    return sorted(
        (tuple(pattern.findall(stanza)[0] for pattern in patterns) for stanza in stanzas),
        key=lambda entry: entry[0],
    )


class Encoder:
    def __init__(self) -> None:
        from huggingface_hub import hf_hub_download
        from onnxruntime import InferenceSession
        from tokenizers import Tokenizer, Truncation

        self.network = InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        settings = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        settings.padding, settings.truncation = None, Truncation(max_length=64)
        self.tokenizer = settings.compile()

    def __call__(self, texts: list[str]) -> np.ndarray:
        """Return the mean of each text's token vectors, at unit length."""
        tokens = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        lengths, vectors = np.array(list(map(len, tokens))), np.empty((len(texts), 384), np.float32)
        for length in np.unique(lengths):  # texts of one length need no padding
            indices = np.flatnonzero(lengths == length)
            for start in range(0, len(indices), BATCH_SIZE):
                batch = indices[start : start + BATCH_SIZE]
                ids = np.array([tokens[i] for i in batch])
                inputs = {
                    "input_ids": ids,
                    "attention_mask": ids * 0 + 1,
                    "token_type_ids": ids * 0,
                }
                vectors[batch] = self.network.run(None, inputs)[0].mean(axis=1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def run_subcommand(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.quality embed", description=__doc__)
    parser.parse_args(arguments)
    _, summaries, sections = zip(*read_package_index(), strict=True)
    X = Encoder()(list(summaries))
    settings = {"init": "random", "n_init": 1, "max_iter": 25, "random_state": 0}
    labelings = {f"k{k}": KMeans(k, **settings).fit(X).labels_ for k in (10, 100, 1000)}
    EMBEDDINGS_PATH.parent.mkdir(exist_ok=True)
    np.savez(EMBEDDINGS_PATH, X=X, section=sections, **labelings)
    return 0
