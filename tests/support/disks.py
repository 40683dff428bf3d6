"""Small file systems, and filling them."""

import errno
import itertools
import shutil
import subprocess
import threading
from contextlib import contextmanager


def mount(folder, options):
    """Mount a tmpfs, and say whether this user may."""
    return not subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]).returncode


def unmount(folder):
    if folder.is_mount():
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def kept_full(disk, *, inodes=False):
    """Take every free block, or inode too, and go on taking whatever is freed."""
    (hog := disk / "hog").mkdir()
    numbers, done = itertools.count(), threading.Event()

    def until_full(take):
        try:
            while True:
                take()
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise

    def fill():
        until_full(lambda: file.write(bytes(1 << 16)))
        if inodes:
            until_full(lambda: (hog / str(next(numbers))).touch())

    def keep_filling():
        while not done.wait(0.001):
            fill()

    with (hog / "blocks").open("wb", buffering=0) as file:
        fill()
        (thread := threading.Thread(target=keep_filling)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
    shutil.rmtree(hog)
