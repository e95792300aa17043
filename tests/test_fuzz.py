"""Damaged headers, in a process with a cap on memory and time. Each must give a mask or a `DPUError`.

For a longer run: `python tests/test_fuzz.py MODEL FOLDER FIRST_SEED LAST_SEED`. The last line names a failing file.
"""

import gzip
import random
import re
import struct
import subprocess
import sys
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from nnunet_dpu.runtime import DPUError, Segmenter

MEMORY, SECONDS = 3 * 2**30, 10
NUMBERS = [0, 1, -1, 2, 3, 4, 5, 7, 8, 255, 32767, -32768, 99999, 2**31 - 1, 1e-30, 1e30, np.nan, np.inf]
WORDS = [b"", b"True", b"False", b"none", b"LIST", b"list", b"time", b"ascii", b'"cm"', b"%s", b"1e308", b"x" * 9000]


def originals(folder):
    """Small whole files of each format, by name."""
    volume, affine = np.random.default_rng(0).integers(1, 250, (5, 6, 7), np.uint8), np.diag([-1.5, -1.5, 8, 1])
    image = SimpleITK.GetImageFromArray(volume.astype(np.int16))
    image.SetSpacing((1.5, 1.5, 8))
    for name in ("a.nii", "a.nrrd", "b.nrrd", "a.mha", "b.mha", "a.gipl"):
        SimpleITK.WriteImage(image, folder / name, name[0] == "b")
    SimpleITK.WriteImage(SimpleITK.Compose(image, image), folder / "a.seq.nrrd")
    nibabel.save(nibabel.Nifti2Image(volume.T, affine), folder / "b.nii")
    nibabel.save(nibabel.MGHImage(volume.T, affine), folder / "a.mgh")
    tifffile.imwrite(folder / "a.tif", volume, imagej=True, truncate=True)
    tifffile.imwrite(folder / "b.tif", volume, tile=(16, 16), compression="zlib")
    for name in ("a.png", "a.bmp", "a.jpg"):
        Image.fromarray(volume[0]).save(folder / name)
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


def mutated(content, rng, *, text):
    """With one edit near the start: a word or a line of a text header, a number, a byte, or the length."""
    at, kind = rng.randrange(min(len(content), 360) or 1), rng.random()
    if text and kind < 0.8 and (parts := list(re.finditer(rb"[-\w.]+" if kind < 0.65 else rb".*\n", content[:420]))):
        part, number = rng.choice(parts), str(rng.choice(NUMBERS)).encode()
        new = rng.choice([number, number, rng.choice(WORDS), part[0] + rng.choice(parts)[0], rng.choice(parts)[0]])
        return content[: part.start()] + new + content[part.end() :]
    if kind < 0.85:
        number, code = rng.choice(NUMBERS), rng.choice("hif")
        packed = struct.pack("<f", number) if code == "f" or isinstance(number, float) else struct.pack("<i", number)
        new = packed[: struct.calcsize(code)]
        at -= at % len(new)
        return content[:at] + new + content[at + len(new) :]
    if kind < 0.95:
        return content[:at] + rng.randbytes(1) + content[at + 1 :]
    return rng.choice([content[: rng.randrange(len(content) + 1)], content + rng.randbytes(9)])


def fuzz(model, folder, seeds):
    import resource
    import signal

    segmenter, read = Segmenter(model, threads=1), 0
    for name in ("whole", "masks"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    files = originals(folder / "whole")
    (folder / "a.json").write_text('{"spacing": [8, 1.5, 1.5]}')
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    warnings.simplefilter("error", RuntimeWarning)
    for seed in seeds:
        rng = random.Random(seed)
        name, content = rng.choice(list(files.items()))
        for _ in range(rng.randint(1, 3)):
            content = mutated(content, rng, text=name.endswith((".nrrd", ".mha")))
        if name.endswith(".nii") and seed % 2:
            name, content = name + ".gz", gzip.compress(content)
        (path := folder / name).write_bytes(content)
        print(f"Seed {seed}: {path}", flush=True)
        signal.alarm(SECONDS)
        try:
            segmenter.segment_file(path, folder / "masks" / name.replace(".jpg", ".png"))
            read += 1
        except DPUError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
    print(read, "were read")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_damaged_headers_give_a_mask_or_an_error(tmp_path):
    from toys import toy_model

    model = toy_model(tmp_path / "m.onnx", changes={"native_spacing": [8, 1, 1]})
    run = subprocess.run([sys.executable, __file__, model, tmp_path, "0", "800"], capture_output=True)
    assert run.returncode == 0, (run.stdout[-200:], run.stderr[-2000:])
    assert 100 < int(run.stdout.split()[-3]) < 700


if __name__ == "__main__":
    fuzz(sys.argv[1], Path(sys.argv[2]), range(int(sys.argv[3]), int(sys.argv[4])))
