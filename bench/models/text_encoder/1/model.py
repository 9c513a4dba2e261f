"""Embeds token ids with all-MiniLM-L6-v2: pad to the longest, run once, mean-pool, normalise."""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        options = onnxruntime.SessionOptions()
        # Spinning threads would be billed to the server as CPU time per request.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        path = Path(os.environ["MINILM_DIR"], "model.onnx")
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def execute(self, requests):
        parts = [pb_utils.get_input_tensor_by_name(r, "input_ids").as_numpy() for r in requests]
        ends = np.cumsum([len(part) for part in parts])
        ids = np.zeros((ends[-1], max(part.shape[1] for part in parts)), np.int64)
        for part, end in zip(parts, ends, strict=True):
            ids[end - len(part) : end, : part.shape[1]] = part
        mask = (ids != 0).astype(np.int64)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (hidden,) = self.session.run(None, feed)
        pooled = (mask[:, None, :].astype(np.float32) @ hidden)[:, 0]
        pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("embedding", rows)])
            for rows in np.split(pooled, ends[:-1])
        ]
