"""PaddleX's own client, and PaddleOCR-VL's whole pipeline, get from the server the text that `LLM.chat` gives.

PaddleX lives in an environment of its own, whose Python is PADDLEX_PYTHON: run `make test-paddlex`.
"""

import io
import json
import os
import subprocess

import pytest

from paddlegen import LLM
from tests.server.conftest import KEY, serving
from tests.support.tiny_vision import ask, noise, write_vision_model

CLIENT = """
import json, sys, paddlex
server, jobs, options, out = map(json.loads, sys.argv[1:])
model = paddlex.create_model("PaddleOCR-VL-0.9B", engine="genai_client", engine_config=server, batch_size=len(jobs))
json.dump([result["result"] for result in model.predict(jobs, **options)], open(out, "w"))
"""
# The layout model's weights would be downloaded, so each page is one block.
PIPELINE = """
import json, sys, paddlex
from paddlex.inference import load_pipeline_config
server, page, options, out = map(json.loads, sys.argv[1:])
config = load_pipeline_config("PaddleOCR-VL") | {"use_layout_detection": False, "use_doc_preprocessor": False}
config["SubModules"]["VLRecognition"]["genai_config"] = server
(result,) = paddlex.create_pipeline(config=config, device="cpu").predict(page, **options)
json.dump([block.content for block in result["parsing_res_list"]], open(out, "w"))
"""
AREAS = {"min_pixels": 900, "max_pixels": 6000}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_vision_model(tmp_path_factory.mktemp("served"))
    with serving(folder) as server:
        yield server, LLM(folder)


def paddlex(script, server, backend, given, options, folder):
    config = {"backend": backend, "server_url": f"{server.url}/v1", "client_kwargs": {"api_key": KEY}}
    arguments = map(json.dumps, (config, given, options, str(folder / "out.json")))
    offline = {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True", "PADDLE_PDX_CACHE_HOME": str(folder)}
    offline |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [os.environ["PADDLEX_PYTHON"], "-c", script, *arguments]
    subprocess.run(command, env=os.environ | offline, cwd=folder, check=True, timeout=300)
    return json.loads((folder / "out.json").read_text())


def as_sent(image, form):
    image.save(file := io.BytesIO(), form)
    return file.getvalue()


@pytest.mark.parametrize(
    ("backend", "form", "areas"), [("vllm-server", "JPEG", AREAS), ("llama-cpp-server", "PNG", {})]
)
def test_the_client(served, tmp_path, backend, form, areas):
    (server, llm), queries = served, ["OCR:", "Table Recognition:", "Formula Recognition:"]
    images = [noise(60 + 50 * seed, 120 - 40 * seed, seed) for seed in range(3)]
    for seed, image in enumerate(images):
        image.save(tmp_path / f"{seed}.png")
    jobs = [{"image": f"{seed}.png", "query": query} for seed, query in enumerate(queries)]
    options = {"max_new_tokens": 24, "skip_special_tokens": True, "repetition_penalty": 1.05}
    chats = [ask(as_sent(image, form), query) for image, query in zip(images, queries, strict=True)]
    wanted = [reply.text for reply in llm.chat(chats, **options, mm_processor_kwargs=areas)]
    assert len(set(wanted)) == 3
    assert paddlex(CLIENT, server, backend, jobs, options | areas, tmp_path) == wanted


def test_the_pipeline(served, tmp_path):
    (server, llm), page = served, noise(200, 140)
    page.save(tmp_path / "page.png")
    wanted = llm.chat(ask(as_sent(page, "JPEG"), "OCR:"), max_new_tokens=24, mm_processor_kwargs=AREAS).text
    assert wanted
    assert paddlex(PIPELINE, server, "vllm-server", "page.png", {"max_new_tokens": 24, **AREAS}, tmp_path) == [wanted]
