import array
import struct


def test_each_row_is_added_up(gpu):
    rows, columns = 3, 1000
    matrix, sums = array.array("f", range(rows * columns)), array.array("f", [0] * rows)
    arguments = struct.pack("PPQ", matrix.buffer_info()[0], sums.buffer_info()[0], columns)
    gpu.launch("row_sums", blocks=rows, threads=256, arguments=arguments)
    assert sums.tolist() == [499_500, 1_499_500, 2_499_500]
