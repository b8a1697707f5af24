import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
(VERSION,) = re.findall(
    r'__version__ = "(.+)"', (HERE / "speculative/__init__.py").read_text("utf-8")
)
# TensorFlow Datasets 4.9 cannot read a data set under protobuf 7, which later sentencepieces need.
SEQIO_LIMITS = ["protobuf<7", "sentencepiece<0.2.2"]
SEQIO = [
    "importlib_resources",
    "seqio",
    "tensorflow",
    "tensorflow-datasets",
    *SEQIO_LIMITS,
]
# constraints/schemas.py knows what this release of outlines-core enforces.
CONSTRAINTS = ["jsonschema>=4.18", "outlines-core>=0.2.14,<0.3"]
T5X_COMMIT = "cc342d419ec3e3e9c4bf1df33c82330cafdc1e16"
CONFIG_PACKAGES = ["speculative.configs", "speculative.configs.t5x"]
T5X_IMPORTS = ["grain", "tensorboard"]

setup(
    name="speculative",
    version=VERSION,
    description="Exact speculative decoding in JAX",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["speculative*"]), *CONFIG_PACKAGES],
    package_dir={"speculative": "speculative", "speculative.configs": "configs"},
    package_data={
        "speculative": ["py.typed"],
        "speculative.kernels.cuda": ["csrc/*"],
        "speculative.kernels.native": ["csrc/*"],
        "speculative.configs": ["*/*.gin"],
        "speculative.reproduction": ["paper/*.csv", "*.txt"],
    },
    include_package_data=False,
    install_requires=[
        "absl-py>=2.0",
        "beautifulsoup4>=4.12",  # For UnicodeDammit.
        "filelock>=3.13",
        "flax>=0.12",
        "gin-config>=0.5",
        "huggingface_hub>=2.4",
        "ijson>=3.3",
        "jax>=0.10,<0.13",  # XLA drops compiler options, such as programs.py's, without notice.
        "jaxtyping>=0.3",
        "jinja2>=3.1.6",  # For report.html and transformers' chat templates.
        "matplotlib>=3.8",
        "ml_dtypes>=0.5",
        # There that release takes two seconds to import. Later Pythons have a JAX that needs it.
        "ml_dtypes!=0.7.0; python_version < '3.12'",
        "numpy>=2.0",
        "packaging>=23",
        "platformdirs>=4",
        "protobuf>=4.25",
        "psutil>=5.9",
        "pydantic>=2.7",
        "rich>=13",
        "rouge-score>=0.1.2",
        "regex>=2024.4",
        "sacrebleu>=2.0",
        "safetensors>=0.8",
        "scipy",
        "sentencepiece>=0.2",
        "tensorstore>=0.1.87",
        "tokenizers>=0.23",
        "transformers>=5.27,<6",
        "xxhash>=3.4",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        # JAX's extras bring NVRTC, and cuda-bindings calls it.
        "cuda": ["jax[cuda13]", "cuda-bindings>=13,<14"],
        "cuda12": ["jax[cuda12]", "cuda-bindings>=12.9,<13"],
        "constraints": CONSTRAINTS,
        "distill": ["optax>=0.2.4"],
        "parquet": ["pyarrow"],
        "torch": ["torch>=2.10"],
        "lm-eval": ["lm_eval>=0.4.13,<0.5"],
        "seqio": SEQIO,
        # T5X is not on PyPI, and imports more than it declares.
        "t5x": [
            f"t5x @ git+https://github.com/google-research/t5x@{T5X_COMMIT}",
            *T5X_IMPORTS,
            *SEQIO,
        ],
        "dev": [
            "hypothesis",
            "ipykernel",
            "mypy",
            "nbclient",
            "optax",
            "pyarrow",
            "pytest",
            "pytest-xdist",
            "ruff",
            *CONSTRAINTS,
        ],
    },
    entry_points={
        "console_scripts": ["speculative = speculative.cli.main:main"],
        "lm_eval.models": ["speculative = speculative.lm_eval:SpeculativeLM"],
    },
)
