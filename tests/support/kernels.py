"""Launches kernels that belong to a test, and so are not in the wheel."""

from opkiln import _native, _placement


def launch(family, name, beside, blocks, threads, arguments):
    """`family` is the path of a gpu_kernel() target. It runs on the GPU of the tensor `beside`."""
    place = _placement.placement(beside)
    (path,) = (family.parent / place.device.architecture).glob(f"{family.name}.*")
    module = place.device.driver.load(place.ordinal, path.read_bytes())
    _native.Queue.of_stream(place.stream).launch(module.kernel(name), blocks, threads, arguments)
