import functools

from speculative.formats.hub import ModelFiles, read_json
from speculative.text import folder_tokenizer


@functools.cache
def tokenizer_of(name):
    files = ModelFiles(str(name))
    tokenizer = folder_tokenizer(files, read_json(files.find("config.json")))
    tokenizer.wait()
    return tokenizer
