"""Feeds TensorFlow Datasets' real builders the rows in TEST_ROWS, in place of their downloads."""

import json
import os

import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True
visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])


def feed(name, split, fields):
    def split_generators(self, dl_manager):
        rows = json.loads(os.environ["TEST_ROWS"])
        return {split: ((i, {f: row[f] for f in fields}) for i, row in enumerate(rows))}

    tfds.builder_cls(name)._split_generators = split_generators


feed("wmt_t2t_translate", "validation", ["en", "de"])
feed("cnn_dailymail", "validation", ["article", "highlights", "id", "publisher"])
feed("lm1b", "test", ["text"])
