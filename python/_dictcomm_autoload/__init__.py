"""What torch runs at the end of its import. It lies outside dictcomm so that, with no variable, it loads nothing."""

import os


def run() -> None:
    if os.getenv("DICTCOMM_PATCH_TORCH"):
        import dictcomm.torch  # noqa: F401  # which reads the variable
