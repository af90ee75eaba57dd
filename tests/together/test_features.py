"""Every cell of the table in docs/features.md."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paddlegen
from paddlegen.errors import OptionError
from tests.engine.models import write_chat_model
from tests.parallel.launching import run
from tests.support.tiny_vision import write_vision_model
from tests.together import ways

TEXT = (Path(__file__).parents[2] / "docs/features.md").read_text()
HEADER, _, *LINES = (
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in itertools.takewhile(bool, TEXT[TEXT.index("| Feature") :].splitlines())
)
CELLS = [(way, line[0], line[column]) for column, way in enumerate(HEADER) if column for line in LINES]
# One column stands for both kinds of export.
CELLS += [pytest.param("native export", *cell[1:], marks=pytest.mark.slow) for cell in CELLS if cell[0] == "export"]
FAMILIES = {
    "encoder-decoder": "flan-t5",
    "experts": "ernie4_5_moe",
    "latent attention": "deepseek_v3",
    "linear attention": "qwen3_5",
    "pictures": "paddleocr_vl",
}


class Bench:
    def __init__(self, place):
        self.place = place
        writers = {"paddleocr_vl": write_vision_model}
        self.folder = functools.cache(lambda name: str(writers.get(name, write_chat_model)(place / name, name)))
        self.llama = self.folder("llama")
        self.features, self.common = functools.cache(ways.features), ways.common(self.llama)
        self.model = functools.cache(ways.load)
        self.llm = paddlegen.LLM(self.model(self.llama), tokenizer=paddlegen.AutoTokenizer.from_pretrained(self.llama))
        self.plain_export = functools.cache(functools.partial(self._export, self.common))
        self.sharded = functools.cache(self._launch)

    def _launch(self, way):
        run(ways.__file__, 2, way, self.llama, self.place)
        first, second = (json.loads((self.place / f"{rank}.json").read_text()) for rank in range(2))
        # Only the first rank streams.
        assert second == first | {"`streamer`": [{"tokens": row["tokens"]} for row in first["`streamer`"]]}
        return first

    def _export(self, options, kernels):
        self.model(self.llama).to_static(self.place / "export", {**options, "return_dict_in_generate": True}, kernels)
        return paddlegen.ExportedModel(self.place / "export")

    def _exported(self, options, kernels):
        """What a program cannot hold is given at the call."""
        try:
            return ways.generate(self._export(options, kernels), ways.PROMPTS, {})
        except OptionError:
            return ways.generate(self.plain_export(kernels), ways.PROMPTS, options)

    def _engine(self, options):
        options = {name: value for name, value in options.items() if name != "tokenizer"}
        rows = []
        for result in self.llm.generate(ways.PROMPTS, **options):
            rows.append({"tokens": result.token_ids})
            if "top_logprobs" in options:
                rows[-1]["top_token_ids"] = [list(top) for top in result.top_logprobs]
                rows[-1]["top_logprobs"] = [list(top.values()) for top in result.top_logprobs]
        return rows

    def cell(self, way, feature):
        """What this way gives, its options, and the model that says what it should give."""
        folder = self.folder(FAMILIES.get(way, "llama"))
        options, plain = self.features(folder)[feature] | self.common, self.model(folder, backend="paddle")
        if way in ways.SHARDED:
            return self.sharded(way)[feature], options, plain
        if way == "engine":
            return ways.attempt(self._engine, options), options, plain
        if way.endswith("export"):
            return ways.attempt(self._exported, options, "paddle" if way == "export" else "native"), options, plain
        model = self.model(folder)
        if way in ("int8", "int4"):
            model = plain = self.model(folder, quantize=way)
        if way == "pictures":
            model, plain = ways.WithPictures(model), ways.WithPictures(plain)
        model = ways.OwnLayer(model) if way == "own Layer" else model
        return ways.attempt(ways.generate, model, ways.PROMPTS, options), options, plain


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("features"))


@pytest.mark.parametrize(("way", "feature", "works"), CELLS)
def test_a_cell(bench, way, feature, works):
    found, options, plain = bench.cell(way, feature)
    if works == "yes":
        assert not isinstance(found, str), found
        for row, expected in zip(found, ways.reference(plain, options), strict=True):
            assert row.keys() == expected.keys()
            assert row["tokens"] == expected["tokens"]
            for name, values in expected.items():
                assert np.size(values)
                assert_allclose(row[name], values, atol=1e-4, err_msg=name, strict=True)
    else:
        assert works == "no"
        assert isinstance(found, str)
        assert any(name in found for name in list(options)[:2] if name not in bench.common)


def test_the_table_has_every_feature_and_each_option_changes_the_text(bench):
    features, model = bench.features(bench.llama), bench.model(bench.llama)
    assert list(features) == [line[0] for line in LINES]

    def tokens(options):
        return [row["tokens"] for row in ways.reference(model, options | bench.common)]

    greedy = tokens({})
    for name, options in list(features.items())[1:]:
        shows_only = next(iter(options)).startswith(("output_", "top_logprobs", *ways.SPEED_ONLY))
        assert (tokens(options) == greedy) == shows_only, name
