"""Runs a peer's script with ONNX Runtime held to one thread, which suits one process to a core."""

import functools
import os
import runpy
import sys

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
import onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
onnxruntime.InferenceSession = functools.partial(onnxruntime.InferenceSession, sess_options=options)
runpy.run_path(sys.argv[1], run_name="__main__")
