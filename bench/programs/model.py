"""The embedding model, the same for every server. As a program, it is the plain loop."""

import os
import sys

import numpy as np
import onnxruntime
import orjson
from plain_loop import report_rates
from tokenizers import Tokenizer

BATCH = 32
WAIT_S = 0.005


class Model:
    def __init__(self):
        folder = os.environ["BENCH_MODEL"]
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._tokenizer.enable_padding()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        # Threads that spin between batches would take the cores from the server around them.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)

    def embed(self, texts):
        """A unit vector for each text, as JSON."""
        encoded = self._tokenizer.encode_batch(texts)
        ids = np.array([one.ids for one in encoded])
        mask = np.array([one.attention_mask for one in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self._session.run(None, inputs)[0] * mask[..., None].astype(np.float32)).sum(1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return [orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY) for vector in vectors]


def loop(text):
    model = Model()
    report_rates(lambda: [vector.decode() for vector in model.embed([text] * BATCH)])


if __name__ == "__main__":
    loop(sys.argv[1])
