"""A float32 CTranslate2 model, which that library quantizes at load when asked to."""

import sys

from ctranslate2.converters import TransformersConverter

if __name__ == "__main__":
    target, source = sys.argv[1:]
    TransformersConverter(source).convert(target, quantization="float32", force=True)
