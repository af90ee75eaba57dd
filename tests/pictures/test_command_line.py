"""`paddlegen generate` and `paddlegen quantize` with pictures."""

import csv
import json

import pytest

from paddlegen import LLM
from tests.engine.models import write_chat_model
from tests.support.tiny_vision import ask, noise

FIRST, SECOND = noise(40, 30, 1), noise(20, 50, 2)
SHORT = ("--max-new-tokens", 8)


@pytest.fixture
def files(tmp_path):
    FIRST.save(tmp_path / "a.png")
    SECOND.save(tmp_path / "b c.tiff")
    return tmp_path


def texts(llm, *chats):
    return [reply.text for reply in llm.chat(list(chats), max_new_tokens=8)]


def test_the_image_flag(run, folder_of, files, llm):
    flags = "--image", files / "a.png", "--image", files / "b c.tiff", "--system", "Be brief."
    out, _ = run("generate", folder_of(), "Compare.", *flags, *SHORT)
    assert [out[:-1]] == texts(llm, [{"role": "system", "content": "Be brief."}, *ask(FIRST, SECOND, "Compare.")])


@pytest.mark.slow
def test_the_image_processors_options(run, folder_of, files):
    folder, options = folder_of("idefics3"), {"do_image_splitting": False}
    flags = "--image", files / "a.png", "--mm-processor-kwargs", json.dumps(options), "--output", "-"
    result = json.loads(run("generate", folder, "OCR:", *flags, *SHORT)[0])
    llm = LLM(folder)
    small, whole = (llm.chat(ask(FIRST, "OCR:"), max_new_tokens=8, mm_processor_kwargs=each) for each in (options, {}))
    assert result["text"] == small.text
    assert result["prompt_tokens"] == len(small.prompt_token_ids) < len(whole.prompt_token_ids)


def test_json_lines_name_images_beside_their_file(run, folder_of, files, llm):
    lines = [{"prompt": "OCR:", "image": "a.png"}, {"prompt": "", "image": ["b c.tiff", "a.png"]}, {"prompt": "Why?"}]
    parts = [{"type": "text", "text": "This:"}, {"type": "image", "path": "b c.tiff"}]
    lines.append({"messages": [{"role": "user", "content": parts}]})
    (files / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out, _ = run("generate", folder_of(), "--chat", "--input", files / "in.jsonl", "--batch-size", 1, *SHORT)
    results = list(map(json.loads, out.splitlines()))
    wanted = texts(llm, ask(FIRST, "OCR:"), ask(SECOND, FIRST), ask("Why?"), ask("This:", SECOND))
    assert [result["text"] for result in results] == wanted
    assert all(result.items() >= line.items() for result, line in zip(results, lines, strict=True))


@pytest.mark.slow
def test_a_table_on_a_quantized_folder(run, folder_of, files):
    run("quantize", folder_of("idefics3"), files / "int4")
    (files / "in.csv").write_text("Prompt;Image \r\nOCR:; a.png\r\nWhat?;b c.tiff\r\n", encoding="utf-8-sig")
    run("generate", files / "int4", "--input", files / "in.csv", "--output", files / "out.csv", *SHORT)
    with open(files / "out.csv", encoding="utf-8-sig", newline="") as file:
        found = [row["text"] for row in csv.DictReader(file)]
    assert found == texts(LLM(folder_of("idefics3"), quantize="int4"), ask(FIRST, "OCR:"), ask(SECOND, "What?"))


def test_bad_images_are_reported_with_their_line_before_anything_runs(run, folder_of, files):
    (files / "cut.png").write_bytes((files / "a.png").read_bytes()[:-50])
    (files / "in.csv").write_text("prompt,image\nOCR:,a.png\nOCR:,cut.png\n")
    out, err = run("generate", folder_of(), "--input", files / "in.csv", status=1)
    assert not out
    assert f"line 3: The image ({files / 'cut.png'}) is damaged" in err
    text_only = write_chat_model(files / "llama")
    assert "reads pictures" in run("generate", text_only, "Why?", "--image", files / "a.png", status=2)[1]
