from safeops.llama import _compat

collect_ignore_glob = [] if _compat.IS_SUPPORTED else ["test_*.py"]
