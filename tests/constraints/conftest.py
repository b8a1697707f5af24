import importlib.util

if importlib.util.find_spec("outlines_core") is None:  # The constraints extra.
    collect_ignore_glob = ["test_*.py"]
