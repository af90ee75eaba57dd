"""Runs programs as a deployment does, without paddlegen: `python bare.py CALLS.json ANSWERS.json`."""

import json
import sys
from pathlib import Path

import numpy as np
from paddle import inference

answers = {}
for prefix, calls in json.loads(Path(sys.argv[1]).read_text()).items():
    config = inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_onednn()
    predictor = inference.create_predictor(config)
    answers[prefix] = []
    for inputs in calls:
        assert set(predictor.get_input_names()) == set(inputs)
        for name, value in inputs.items():
            dtype = np.float32 if name in ("temperature", "top_p") else np.int64
            predictor.get_input_handle(name).copy_from_cpu(np.atleast_1d(np.array(value, dtype)))
        predictor.run()
        outputs = predictor.get_output_names()
        answers[prefix].append([predictor.get_output_handle(name).copy_to_cpu().tolist() for name in outputs])
assert "paddlegen" not in sys.modules
Path(sys.argv[2]).write_text(json.dumps(answers))
