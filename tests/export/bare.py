"""Runs programs as a deployment does, without paddlegen: `python bare.py CALLS.json ANSWERS.json`.

An answer is the ids and scores, or the text of an error. A call with "steps" runs so many at a time.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op


def predictor_of(prefix, ending):
    if Path(f"{prefix}.operators.so").exists():
        load_op_meta_info_and_register_op(f"{prefix}.operators.so")
    config = inference.Config(f"{prefix}.{ending}", f"{prefix}.pdiparams")
    config.disable_onednn()
    config.disable_glog_info()
    return inference.create_predictor(config)


def array(name, value):
    return np.atleast_1d(np.array(value, np.float32 if name in ("temperature", "top_p") else np.int64))


def whole(predictor, inputs):
    assert set(predictor.get_input_names()) == set(inputs)
    for name, value in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(array(name, value))
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu().tolist() for name in predictor.get_output_names()]


def in_steps(predictor, inputs):
    """The inputs' "edits" replace parts of the state after the first run."""
    edits = {name: paddle.to_tensor(value) for name, value in inputs.pop("edits", {}).items()}
    given = {name: paddle.to_tensor(array(name, value)) for name, value in {**inputs, "resume": 0}.items()}
    while True:
        outputs = predictor.run([given.get(name, given["resume"]) for name in predictor.get_input_names()])
        given |= {name.removeprefix("next_"): x for name, x in zip(predictor.get_output_names(), outputs, strict=True)}
        if given["state.reasons"].all():
            return [x.tolist() for x in outputs[:2]]
        given |= {"resume": paddle.to_tensor([1]), **edits}


def answers_of(prefix, calls):
    predictors = {}
    for inputs in calls:
        ending, run = ("steps.json", in_steps) if "steps" in inputs else ("json", whole)
        try:
            predictors[ending] = predictors.get(ending) or predictor_of(prefix, ending)
            yield run(predictors[ending], inputs)
        except (ValueError, RuntimeError, MemoryError, OSError) as error:
            yield f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    asked, answered = sys.argv[1:]
    suffix = ""
    if paddle.distributed.get_world_size() > 1:
        from paddle.distributed import fleet

        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"mp_degree": paddle.distributed.get_world_size()}
        fleet.init(is_collective=True, strategy=strategy)
        suffix = f".rank{paddle.distributed.get_rank()}"
    calls = json.loads(Path(asked).read_text())
    answers = {prefix: list(answers_of(prefix + suffix, own)) for prefix, own in calls.items()}
    assert "paddlegen" not in sys.modules
    Path(answered + suffix).write_text(json.dumps(answers))
