"""Decoders that also read pictures."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from paddlegen.decoding.ids import as_array
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.sequence import PlacedPicture, Prompt
from paddlegen.errors import InputError, OptionError
from paddlegen.generation.intake import GenerateCall
from paddlegen.images.picture import Picture
from paddlegen.modeling.causal import CausalLM


class ImageTextToText(CausalLM):
    """The base of a family whose network has a tower. Its config's `image_token_id` holds the pictures' places."""

    # The keywords of `generate` and `forward` that `_pictures_in` gets, in its order. The first is pixel_values.
    _picture_inputs: ClassVar[tuple[str, ...]]
    # Further outputs of the family's processor, which are accepted and not read.
    _redundant_inputs: ClassVar[tuple[str, ...]] = ()

    def to_static(self, path: str | os.PathLike[str], config: Any = None, kernels: str = "paddle") -> None:
        raise OptionError(f"{type(self).__name__} reads pictures, which an export cannot do.")

    @abstractmethod
    def _pictures_in(self, *arrays: Any) -> list[Picture]:
        """The pictures of all prompts in turn, from transformers' inputs."""

    def _picture_keywords(self) -> tuple[str, ...]:
        return *self._picture_inputs, *self._redundant_inputs

    def _input_keywords(self) -> list[str]:
        return [*super()._input_keywords(), *self._picture_keywords()]

    def _read_call(self, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> GenerateCall:
        given = {name: inputs.pop(name) for name in self._picture_keywords() if name in inputs}
        call = super()._read_call(plan, input_ids, inputs)
        self._take_pictures(call.prompts, given)
        if self._has_own_hooks() and any(prompt.pictures for prompt in call.prompts):
            self._refuse_hooks()
        return call

    def _show(self, prompt: Prompt, pictures: Sequence[Picture]) -> None:
        """Places the pictures that `LLM` has made, which need no detour through transformers' arrays."""
        if self._has_own_hooks():
            self._refuse_hooks()
        self._place_pictures([prompt], pictures)

    def _refuse_hooks(self) -> None:
        raise OptionError(
            f"{type(self).__name__} overrides forward, so it cannot generate from pixel_values or images."
        )

    def _take_pictures(self, prompts: Sequence[Prompt], inputs: dict[str, Any]) -> None:
        super()._take_pictures(prompts, {name: x for name, x in inputs.items() if name not in self._picture_keywords()})
        arrays = {name: as_array(inputs[name], name) for name in self._picture_inputs if inputs.get(name) is not None}
        if not arrays:
            return
        pixels, *others = map(arrays.get, self._picture_inputs)
        if pixels is None:
            raise InputError(f"{next(iter(arrays))} needs pixel_values.")
        if pixels.dtype.kind != "f" or not np.isfinite(pixels).all():
            raise InputError("pixel_values must be finite floats, as the processor gives them.")
        self._place_pictures(prompts, self._pictures_in(pixels.astype(np.float32, copy=False), *others))

    def _place_pictures(self, prompts: Sequence[Prompt], pictures: Sequence[Picture]) -> None:
        """Gives each picture the next run of image tokens."""
        tower, token = self._network.tower, self.config.image_token_id
        assert tower is not None
        if any(each.embeds is not None for each in prompts):
            raise InputError("pixel_values go with input_ids, and not with inputs_embeds.")
        if tower.shape.on_grid and any(each.positions is not None for each in prompts):
            raise InputError("position_ids do not go with this model's pictures, which have positions on three axes.")
        grids, side = list(map(tower.tokens_of, pictures)), tower.shape.patch * tower.shape.merge
        for picture, grid in zip(pictures, grids, strict=True):
            # As under a convolution, pixels beyond the last whole patch are left out.
            if not all(grid) or any(length % side >= tower.shape.patch for length in picture.pixels.shape[:2]):
                raise InputError(f"A picture's sides must be multiples of {side}, not {picture.pixels.shape[:2]}.")
        wanted, found = sum(rows * columns for rows, columns in grids), sum(each.ids.count(token) for each in prompts)
        if wanted != found:
            raise InputError(
                f"The pictures take {wanted} tokens, but the input has image_token_id {token} {found} times. "
                "Is it truncated, or from another model's processor?"
            )
        waiting = list(zip(pictures, grids, strict=True))[::-1]
        for prompt in prompts:
            placed, stop = [], 0
            while token in prompt.ids[stop:]:
                (picture, grid), start = waiting.pop(), prompt.ids.index(token, stop)
                placed.append(PlacedPicture(picture, picture.digest(), start, *grid))
                if prompt.ids[start : (stop := placed[-1].stop)].count(token) != stop - start:
                    raise InputError(f"A picture's {stop - start} image tokens must follow each other in one prompt.")
            prompt.pictures = tuple(placed)
