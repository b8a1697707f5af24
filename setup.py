import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
(VERSION,) = re.findall(
    r'__version__ = "(.+)"', (HERE / "speculative/__init__.py").read_text("utf-8")
)

setup(
    name="speculative",
    version=VERSION,
    description="Exact speculative decoding in JAX",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["speculative*"]), "speculative.configs"],
    package_dir={"speculative": "speculative", "speculative.configs": "configs"},
    package_data={
        "speculative": ["py.typed"],
        "speculative.kernels": ["csrc/*"],
        "speculative.configs": ["*/*.gin"],
    },
    include_package_data=False,
    install_requires=[
        "absl-py>=2.0",
        "flax>=0.12",
        "gin-config>=0.5",
        "huggingface_hub>=1.0",
        "jax>=0.10",
        "jaxtyping>=0.3",
        "numpy>=2.0",
        "rich>=13",
        "safetensors>=0.5",
        "sentencepiece>=0.2",
        "tokenizers>=0.20",
    ],
    extras_require={
        "dev": ["hypothesis", "matplotlib", "mypy", "pytest", "pytest-xdist", "ruff", "scipy"],
    },
    entry_points={"console_scripts": ["speculative = speculative.cli.main:main"]},
)
