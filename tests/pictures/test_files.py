"""Images as people have them, damaged ones, and the parts of messages that hold them."""

import base64
import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from paddlegen import AutoProcessor
from paddlegen.errors import ContextLengthError, InputError, OptionError
from paddlegen.images.reading import ImageSource
from tests.engine.models import TIDE
from tests.support.tiny_vision import IMAGE_TOKEN, ask, noise

# Few colours, so that a palette holds them. White stands where a file is transparent.
PIXELS = np.uint8([[255, 255, 255], [0, 0, 0], [200, 30, 30], [20, 90, 220]])[np.asarray(noise(48, 32))[..., 0] % 4]
CLEAN, GREY = Image.fromarray(PIXELS), noise(48, 32).getchannel(0)
WHITE = (PIXELS == 255).all(-1, keepdims=True)
TRANSPARENT = Image.fromarray(np.where(WHITE, 0, np.dstack([PIXELS, np.full(WHITE.shape, 255)])).astype(np.uint8))
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
# How a camera stores an upright picture under each EXIF orientation.
STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
STORED |= {7: "TRANSVERSE", 8: "ROTATE_270"}


def saved(image, form, **options):
    image.save(file := io.BytesIO(), form, **{"lossless": True, "quality": 100, "subsampling": 0, **options})
    return file.getvalue()


def tiff(image, **options):
    image.save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue()


def read(given):
    return np.asarray(ImageSource(given, "The image").decode())


def palette_with_hole():
    image = CLEAN.quantize(4)
    colours = np.uint8(image.getpalette()).reshape(-1, 3)
    hole = int((colours == 255).all(1).argmax())
    colours[hole] = 7
    image.putpalette(colours.tobytes())
    return saved(image, "PNG", transparency=hole)


FORMS = {
    **{form: (saved(CLEAN, form), CLEAN) for form in ("PNG", "WEBP", "BMP", "GIF")},
    **{f"TIFF, {kind}": (tiff(CLEAN, compression=kind), CLEAN) for kind in ("raw", "tiff_lzw")},
    **{f"transparent {form}": (saved(TRANSPARENT, form), CLEAN) for form in ("PNG", "WEBP")},
    "transparent TIFF": (tiff(TRANSPARENT), CLEAN),
    "palette": (saved(CLEAN.quantize(4), "PNG"), CLEAN),
    "transparent palette": (palette_with_hole(), CLEAN),
    "CMYK": (tiff(CLEAN.convert("CMYK")), CLEAN),
    "grey": (saved(GREY, "PNG"), GREY),
    "grey with alpha": (saved(GREY.convert("LA"), "PNG"), GREY),
    "16-bit PNG": (saved(DEEP, "PNG"), GREY),
    "16-bit TIFF": (tiff(DEEP), GREY),
    "fax": (tiff(GREY.convert("1"), compression="group4"), GREY.convert("1")),
    "array": (PIXELS, CLEAN),
    "PIL image": (TRANSPARENT, CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_lossless_form_gives_the_clean_pixels(form):
    given, clean = FORMS[form]
    assert np.array_equal(read(given), np.asarray(clean.convert("RGB")))


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_jpeg_gives_them_nearly(mode):
    for options in ({}, {"progressive": True}):
        found = read(saved(CLEAN.convert(mode), "JPEG", **options))
        assert np.abs(found.astype(int) - np.asarray(CLEAN.convert(mode).convert("RGB"))).max() <= 4


def test_a_phones_jpeg_gives_its_first_frame():
    found = read(saved(CLEAN, "MPO", save_all=True, append_images=[GREY.convert("RGB")]))
    assert np.abs(found.astype(int) - PIXELS).max() <= 4


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_exif_turns_it_upright(form):
    for orientation, turn in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        stored = CLEAN.transpose(Image.Transpose[turn])
        data = tiff(stored, exif=exif) if form == "TIFF" else saved(stored, form, exif=exif)
        for given in (data, *[Image.open(io.BytesIO(data))] * 2):
            assert np.abs(read(given).astype(int) - PIXELS).max() <= 4 * (form == "JPEG"), orientation


def test_every_way_to_write_a_part_gives_one_answer(llm, tmp_path):
    data = saved(CLEAN, "PNG")
    (path := tmp_path / "图 1.jpg").write_bytes(data)
    digits = base64.b64encode(data).decode()
    wrapped = f"DATA:image/jpeg;base64,{base64.encodebytes(data).decode()}"
    parts = [{"type": "image", "image": each} for each in (CLEAN, data, path, str(path), wrapped)]
    parts += [{"type": "image", "path": str(path)}, {"type": "image", "url": str(path)}]
    parts += [
        {"type": "image", "base64": digits},
        {"type": "image_url", "image_url": {"url": f"data:;base64,{digits}"}},
    ]
    parts += [{"type": "image_url", "image_url": "data:image/png;base64," + digits.replace("+", "-").rstrip("=")}]
    chats = [[{"role": "user", "content": [part]}] for part in parts]
    *same, other = (tuple(each.token_ids) for each in llm.chat([*chats, ask(GREY)], max_new_tokens=8))
    assert len(set(same)) == 1
    assert other not in same
    assert "".join(llm.stream(chats[0], max_new_tokens=8)) == llm.chat(chats[0], max_new_tokens=8).text


def png_that_claims(width, height):
    data = saved(CLEAN, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "is no PNG"),
        (b"%PDF-1.7 and so on", "is no PNG"),
        (saved(CLEAN, "EPS"), "is no PNG"),
        (saved(CLEAN, "PNG")[:-60], "is damaged"),
        (saved(CLEAN, "PNG")[:80] + b"\0\1" + saved(CLEAN, "PNG")[82:], "is damaged"),
        (png_that_claims(8001, 8000), "8001 x 8000 pixels, more than the 64,000,000"),
        (png_that_claims(10**4, 10**4), "more than the 64,000,000"),
        (png_that_claims(10**6, 10**6), "more than the 64,000,000"),
        (tiff(CLEAN, save_all=True, append_images=[noise(9, 9)]), "several pages"),
        ("data:image/png;base64,!!!!", "not base64"),
        ("data:image/png,%89PNG", "must be in base64"),
        ("nowhere/a.png", r"\(nowhere/a.png\) cannot be read: No such file"),
        ("http://127.0.0.1/a.png", "fetches no address"),
        (np.zeros((3, 9, 9), np.float32), "must be uint8"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        (None, "An image is a PIL image"),
    ],
    ids=lambda value: str(value)[:12] if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_image_is_named_before_any_is_decoded(llm, monkeypatch, given, cause):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("A file was decoded."))
    parts = [{"type": "image", "image": each} for each in (saved(CLEAN, "PNG"), given)]
    with pytest.raises(InputError, match=f"^Image 2.*{cause}"):
        llm.chat([{"role": "user", "content": parts}])


def test_other_refusals(llm):
    for parts, error, cause in [
        ([saved(CLEAN, "JPEG")[:-400]], InputError, "The image is damaged: .*truncated"),
        ([Image.new("F", (9, 9))], InputError, "no fixed white"),
        ([noise(2000, 9)], InputError, "over 200 times"),
        ([b"unread"] * 33, InputError, "32 images, not 33"),
        ([*[noise(200, 200)] * 13, saved(CLEAN, "JPEG")[:-400]], ContextLengthError, "context of 2048"),
    ]:
        with pytest.raises(error, match=cause):
            llm.chat(ask(*parts))
    with pytest.raises(InputError, match="only in a user's messages"):
        llm.chat([{**ask(CLEAN)[0], "role": "system"}, *ask("Why?")])
    with pytest.raises(InputError, match="Each part of message 1"):
        llm.chat([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}])
    for options, cause in [({"max_pixel": 9}, "Did you mean 'max_pixels'"), ({"min_pixels": 10**9}, "from 1 to")]:
        with pytest.raises(OptionError, match=cause):
            llm.chat(ask(CLEAN), mm_processor_kwargs=options)


@pytest.mark.filterwarnings("ignore")
def test_seeded_damage_gives_pixels_or_a_refusal():
    chooser, outcomes = random.Random(0), set()
    for data in [saved(CLEAN, form) for form in ("PNG", "JPEG", "WEBP", "GIF", "BMP")] + [tiff(CLEAN)]:
        for _ in range(25):
            damaged = bytearray(data[: chooser.choice([len(data), chooser.randrange(1, len(data))])])
            damaged[chooser.randrange(min(len(damaged), 160))] = chooser.randrange(256)
            outcome = "refused"
            with contextlib.suppress(InputError):
                outcome = read(bytes(damaged)).shape[2]
            outcomes.add(outcome)
    assert outcomes == {"refused", 3}


def test_a_message_cannot_spell_an_image_token(llm):
    plain = llm.chat(ask(CLEAN, "x"), max_new_tokens=1).prompt_token_ids
    for texts in (["<|IMAGE_PLACEHOLDER|>", "x"], ["<|IMAGE_PLACE", "HOLDER|>"]):
        ids = llm.chat(ask(texts[0], CLEAN, texts[1]), max_new_tokens=1).prompt_token_ids
        assert ids.count(IMAGE_TOKEN) == plain.count(IMAGE_TOKEN) == 24
        assert "".join(texts) in llm.tokenizer.decode(ids, skip_special_tokens=True)


def test_a_template_that_reads_only_parts_is_given_plain_text_and_tools(llm):
    messages = [{"role": "system", "content": "Be brief."}, *ask(CLEAN, "Why?")]
    ids = llm.chat(messages, tools=[TIDE], max_new_tokens=1).prompt_token_ids
    assert all(words in llm.tokenizer.decode(ids) for words in ("Be brief.", "Tells the tide.", "Why?"))
    assert ids.count(IMAGE_TOKEN) == 24


def test_the_processors_options_can_be_given_at_loading_or_in_a_call(folder_of, llm):
    plain, text = AutoProcessor.from_pretrained(folder_of()), "<|IMAGE_PLACEHOLDER|>"
    size = {"size": {"shortest_edge": 100, "longest_edge": 400}}
    for batch in (
        AutoProcessor.from_pretrained(folder_of(), max_pixels=400)(CLEAN, text),
        plain(CLEAN, text, max_pixels=400),
        plain([[CLEAN]], [text], images_kwargs=size),
    ):
        assert batch.image_grid_thw.tolist() == [[1, 4, 6]]
    assert plain(CLEAN, text).image_grid_thw.tolist() == [[1, 8, 12]]
    assert llm.chat(ask(CLEAN), mm_processor_kwargs=size, max_new_tokens=1).prompt_token_ids.count(IMAGE_TOKEN) == 6
    whole = AutoProcessor.from_pretrained(folder_of("idefics3"), do_image_splitting=False)(CLEAN, "<image>")
    assert whole.pixel_values.shape == (1, 1, 3, 16, 16)
    with pytest.raises(InputError, match="each of the 2 images, not 1"):
        plain([CLEAN, CLEAN], text)
