"""The one change to the process that cannot be undone."""

import ctypes
import platform


def tune_process() -> None:
    """Make steps on a CPU faster, for the rest of the process. The command line calls this itself.

    glibc hands large freed blocks back to the kernel, and every step then faults them in again. This has it keep them.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
