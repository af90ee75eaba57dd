"""Every cell of the tables in docs/features.md."""

import contextlib
import functools
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paddlegen
from paddlegen.errors import OptionError
from tests.parallel.launching import run
from tests.together import kinds, ranks, ways

TEXT = (Path(__file__).parents[2] / "docs/features.md").read_text()
JOB_OF = {layout: job for job, layouts in ranks.JOBS.items() for layout in layouts}
SLOW = {*JOB_OF, *kinds.EXPORTS, "Triton"}
FAMILIES = ["encoder-decoder", "experts", "latent attention", "linear attention", "pictures"]


def table(corner):
    """The cells of the table with this first heading, each as its column, its row and its word."""
    lines = itertools.takewhile(bool, TEXT[TEXT.index(f"| {corner} |") :].splitlines())
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    cells = [(column, row[0], row[at]) for at, column in enumerate(header) if at for row in rows]
    # One column may stand for both kinds of export.
    return [(each, *rest) for column, *rest in cells for each in (kinds.EXPORTS if column == "export" else [column])]


OPTIONS, MODELS, PATHS = map(table, ["Option", "Model or input", "Path"])
TRIED = [cell for cell in MODELS if cell[2] != "\N{EN DASH}"]


def each_cell(cells):
    cases = [pytest.param(*cell, marks=[pytest.mark.slow] * (cell[0] in SLOW)) for cell in cells]
    return pytest.mark.parametrize(("column", "row", "works"), cases)


class Bench:
    def __init__(self, place):
        self.place, self.trials = place, {layers: kinds.Trials(place, layers) for layers in (1, 2)}
        self.llama = kinds.files(place, "llama")
        self.features, self.common = functools.cache(ways.features), ways.common(self.llama)
        self.model = functools.cache(ways.load)
        self.llm = paddlegen.LLM(self.model(self.llama), tokenizer=paddlegen.AutoTokenizer.from_pretrained(self.llama))
        self.plain_export = functools.cache(functools.partial(self._export, self.common))
        self._launched = functools.cache(self._launch)

    def sharded(self, layout, row):
        if isinstance(results := self._launched(JOB_OF[layout]), AssertionError):
            raise results
        first, second = (found[layout][row] for found in results)
        if isinstance(first, str):
            assert second == first.replace("rank=0", "rank=1")
        else:
            # Only the first rank streams.
            assert second == ([{"tokens": each["tokens"]} for each in first] if row == "`streamer`" else first)
        return first

    def _launch(self, job):
        # The ranks must not both write a checkpoint.
        for name in kinds.KINDS:
            self.trials[2].files(name)
        self.trials[1].files("experts")
        rows = {name: [row for column, row, _ in OPTIONS + TRIED + PATHS if column == name] for name in JOB_OF}
        (self.place / "cells.json").write_text(json.dumps(rows))
        try:
            run(ranks.__file__, 2, job, self.place)
        except AssertionError as error:
            return error  # which is then cached, so that a failed job is not launched again for each cell
        return [json.loads((self.place / f"{rank}.json").read_text()) for rank in range(2)]

    def _export(self, options, kernels):
        model = self.model(self.trials[1].files("float weights"))
        model.to_static(self.place / "export", {**options, "return_dict_in_generate": True}, kernels)
        return paddlegen.ExportedModel(self.place / "export")

    def _exported(self, options, kernels):
        """What a program cannot hold is given at the call."""
        if options != self.common:
            with contextlib.suppress(OptionError):
                return ways.generate(self._export(options, kernels), ways.PROMPTS, {})
        return ways.generate(self.plain_export(kernels), ways.PROMPTS, options)

    def _through_llm(self, options):
        options = {name: value for name, value in options.items() if name != "tokenizer"}
        rows = []
        for result in self.llm.generate(ways.PROMPTS, **options):
            rows.append({"tokens": result.token_ids})
            if "top_logprobs" in options:
                rows[-1]["top_token_ids"] = [list(top) for top in result.top_logprobs]
                rows[-1]["top_logprobs"] = [list(top.values()) for top in result.top_logprobs]
        return rows

    def option(self, column, row):
        """What this column gives for an option, all the call's options, and the model that says what it should give."""
        folder = self.trials[kinds.depth(column)].files(column if column in FAMILIES else "float weights")
        options = self.features(folder)[row] | self.common
        model = plain = self.model(folder, quantize=column) if column in ("int8", "int4") else self.model(folder)
        if column in JOB_OF:
            return self.sharded(column, row), options, plain
        if column == "`LLM`":
            return ways.attempt(self._through_llm, options), options, plain
        if column in kinds.EXPORTS:
            return ways.attempt(self._exported, options, kinds.EXPORTS[column]), options, plain
        if column in kinds.BACKENDS:
            model = self.model(folder, backend=kinds.BACKENDS[column])
        elif column == "pictures":
            model = plain = ways.WithPictures(model)
        elif column == "own Layer":
            model = ways.OwnLayer(model)
        else:
            assert column in ("native", "int8", "int4", *FAMILIES)
        if column == "Triton":
            options |= {"max_new_tokens": 1 if "thoughts" in options else 2}
        return ways.attempt(ways.generate, model, ways.PROMPTS, options), options, plain


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("features"))
    with contextlib.closing(bench.llm):
        yield bench


@pytest.fixture
def interpreter(column):
    with ranks.interpreting() if column == "Triton" else contextlib.nullcontext():
        yield


def assert_same(found, expected, bound=1e-4):
    assert isinstance(found, list), found
    for row, wanted in zip(found, expected, strict=True):
        assert row.keys() == wanted.keys()
        assert row["tokens"] == wanted["tokens"]
        for name, values in wanted.items():
            assert np.size(values)
            assert_allclose(row[name], values, atol=bound, err_msg=name, strict=True)


def assert_refused(found, works, cause):
    assert works == "no"
    assert isinstance(found, str), found
    assert cause, found
    assert re.search(cause, found)


@each_cell(OPTIONS)
@pytest.mark.usefixtures("interpreter")
def test_an_option(bench, column, row, works):
    found, options, plain = bench.option(column, row)
    if works == "yes":
        assert_same(found, ways.reference(plain, options))
    else:
        assert_refused(found, works, "|".join(name for name in list(options)[:2] if name not in bench.common))


@each_cell(TRIED)
@pytest.mark.usefixtures("interpreter")
def test_a_model_or_input(bench, column, row, works):
    assert column in (*JOB_OF, *kinds.BACKENDS, *kinds.EXPORTS, "`LLM`", "speculation")
    trials = bench.trials[kinds.depth(column)]
    found = bench.sharded(column, row) if column in JOB_OF else ways.attempt(trials.found, row, column)
    if works == "yes":
        assert isinstance(found, list), found
        rounds_elsewhere = column == "Triton" and "_dtype" in row
        expected = trials.expected(row, column if column in kinds.BACKENDS else None)
        for result in found:
            assert_same(result, expected, 0.02 if rounds_elsewhere else 1e-4)
        if rounds_elsewhere:
            unrounded = trials.expected("float weights", column)
            assert found[0][0]["score"] != pytest.approx(unrounded[0]["score"], abs=1e-5)
    else:
        assert_refused(found, works, kinds.KINDS[row].cause)


@each_cell(PATHS)
def test_a_path_on_several_ranks(bench, column, row, works):
    found, trials = bench.sharded(column, row), bench.trials[kinds.depth(column, row)]
    if works == "yes":
        assert isinstance(found, list), found
        for result in found:
            assert_same(result, trials.expected("experts", row if row in kinds.BACKENDS else None))
    else:
        assert_refused(found, works, f"{column}=2")


def test_the_table_has_every_option_and_each_changes_the_text(bench):
    features, model = bench.features(bench.llama), bench.model(bench.llama)
    assert list(features) == list(dict.fromkeys(row for _, row, _ in OPTIONS))

    def tokens(options):
        return [row["tokens"] for row in ways.reference(model, options | bench.common)]

    greedy = tokens({})
    for name, options in list(features.items())[1:]:
        shows_only = next(iter(options)).startswith(("output_", "top_logprobs", *ways.SPEED_ONLY))
        assert (tokens(options) == greedy) == shows_only, name


def test_the_table_has_every_kind_and_a_path_that_ignored_one_would_fail(bench):
    assert list(kinds.KINDS) == list(dict.fromkeys(row for _, row, _ in MODELS))
    assert {row for _, row, _ in set(MODELS) - set(TRIED)} == {"own Layer"}
    scores = {name: [row["score"] for row in bench.trials[2].expected(name, None)] for name in kinds.KINDS}
    for one, other in itertools.combinations(scores, 2):
        stored_alike = one.startswith("`quantize") and other == f"stored {one[11:15]} folder"
        assert np.allclose(scores[one], scores[other], rtol=0, atol=2e-4) == stored_alike, (one, other)
