"""Shares a matrix out among teams of threads, as kernels/rows/arguments.h describes."""

from typing import NamedTuple

_THREADS_OF_SMALL_TEAMS = 128
MAX_THREADS_IN_GRID = 2**32 - 1  # HIP's limit.
_CPU_SEGMENT_WIDTH = 2**14


class Grid(NamedTuple):
    width: int
    segment_width: int
    segments: int
    rows: int
    lanes: int
    team_shift: int
    teams_in_block: int
    teams: int

    @property
    def blocks(self) -> int:
        return self.teams // self.teams_in_block

    @property
    def threads(self) -> int:
        return self.lanes * self.teams_in_block


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _checked(grid: Grid) -> Grid:
    if grid.teams * grid.lanes > MAX_THREADS_IN_GRID or grid.rows > MAX_THREADS_IN_GRID:
        raise ValueError(
            f"{grid.rows} rows of {grid.width} take more than 2^32 threads; split the tensor."
        )
    return grid


def on_gpu(
    rows: int,
    width: int,
    *,
    per_thread: int,
    max_lanes: int,
    wave_size: int,
    splits_rows: bool,
    processors: int | None = None,
) -> Grid:
    """Gives each thread `per_thread` columns. Where that takes more than `max_lanes`, rows are
    split or, if they may not be, each thread has more. Given `processors`, it has only as many
    teams as those hold at once, and each takes several rows.
    """
    wanted = ceil_div(width, per_thread)
    segments = ceil_div(wanted, max_lanes) if splits_rows else 1
    wanted = min(ceil_div(wanted, segments), max_lanes)
    if wanted <= wave_size:
        shift = (wanted - 1).bit_length()
        lanes, teams_in_block = 1 << shift, _THREADS_OF_SMALL_TEAMS >> shift
    else:
        shift, lanes, teams_in_block = 31, ceil_div(wanted, wave_size) * wave_size, 1
    segment_width = lanes * per_thread if segments > 1 else width
    segments = ceil_div(width, segment_width)

    blocks = ceil_div(rows * segments, teams_in_block)
    if processors is not None:  # Such a kernel fills a processor's registers with `max_lanes`.
        blocks = min(blocks, max_lanes // (lanes * teams_in_block) * processors)
    teams = blocks * teams_in_block
    return _checked(Grid(width, segment_width, segments, rows, lanes, shift, teams_in_block, teams))


def on_cpu(rows: int, width: int, *, splits_rows: bool) -> Grid:
    segment_width = _CPU_SEGMENT_WIDTH if splits_rows else width
    segments = ceil_div(width, segment_width)
    return _checked(Grid(width, segment_width, segments, rows, 1, 0, 1, rows * segments))
