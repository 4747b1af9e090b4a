"""On two ranks with a core each: a program's step on both, on one while the other sleeps, and on
each by itself at the same time, which shows what the host allows. Rank 0 prints the medians."""

import json
import statistics
import sys
import time

from mpi4py import MPI

import collsim

WORLD, ROUNDS, STEPS, WARM_UP = MPI.COMM_WORLD, 10, 5, 2


def steps(program, comm):
    return collsim.run(program, repeat=STEPS, comm=comm).step_seconds[WARM_UP:]


def from_both(seconds):
    waiting = WORLD.Ibarrier()
    while not waiting.Test():
        time.sleep(0.01)
    return WORLD.allgather(seconds)


program, together, alone, side_by_side = collsim.load(sys.argv[1]), [], [], []
for turn in range(ROUNDS):
    together += steps(program, WORLD)
    alone += from_both(steps(program, MPI.COMM_SELF) if WORLD.rank == turn % 2 else [])[turn % 2]
    side_by_side += map(max, *from_both(steps(program, MPI.COMM_SELF)))
if WORLD.rank == 0:
    print(json.dumps(list(map(statistics.median, (together, alone, side_by_side)))))
