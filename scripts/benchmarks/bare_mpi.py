"""Under mpirun: collsim's collectives beside bare mpi4py, by turns. Rank 0 prints JSON rows."""

import json
import statistics
import time

import numpy as np
from mpi4py import MPI

import collsim

COMM, RANKS = MPI.COMM_WORLD, MPI.COMM_WORLD.size
ROUNDS, ITERATIONS = 7, 2000
# Each run of collsim has fresh buffers, which take some ten steps to settle in the caches.
LONG, SHORT = (60, 20), (9, 2)  # steps, and how many of them warm up
HEADER = f"""HloModule benchmark, replica_count={RANKS}
plus {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}}
grow {{
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  both = f32[] add(a, b)
  cross = f32[] multiply(a, b)
  ROOT c = f32[] add(both, cross)
}}
"""
LOOP = f"""
more {{
  state = (s32[], f32[256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  n = s32[] constant({ITERATIONS})
  ROOT go = pred[] compare(i, n), direction=LT
}}
step {{
  state = (s32[], f32[256]) parameter(0)
  i = s32[] get-tuple-element(state), index=0
  x = f32[256] get-tuple-element(state), index=1
  one = s32[] constant(1)
  next = s32[] add(i, one)
  sum = f32[256] all-reduce(x), replica_groups={{}}, to_apply=plus
  ROOT out = (s32[], f32[256]) tuple(next, sum)
}}
ENTRY main {{
  x = f32[256] parameter(0)
  zero = s32[] constant(0)
  start = (s32[], f32[256]) tuple(zero, x)
  ROOT end = (s32[], f32[256]) while(start), condition=more, body=step
}}"""
# The HLO, the MPI call, and what the whole size is divided by in the operand and in the result.
COLLECTIVES = {
    "all-reduce": ("all-reduce(x), to_apply=plus", COMM.Allreduce, 1, 1),
    "custom reducer": ("all-reduce(x), to_apply=grow", COMM.Allreduce, 1, 1),
    "reduce-scatter": (
        "reduce-scatter(x), dimensions={0}, to_apply=plus",
        COMM.Reduce_scatter_block,
        1,
        RANKS,
    ),
    "all-gather": ("all-gather(x), dimensions={0}", COMM.Allgather, RANKS, 1),
    "all-to-all": ("all-to-all(x), dimensions={0}", COMM.Alltoall, 1, 1),
}


def by_turns(text, bare, steps, warm_up):
    program, ours, theirs = collsim.parse(HEADER + text), [], []
    for _ in range(ROUNDS):
        ours += collsim.run(program, repeat=steps).step_seconds[warm_up:]
        for step in range(steps):
            COMM.Barrier()
            began = time.perf_counter()
            bare()
            COMM.Barrier()
            theirs += [time.perf_counter() - began] * (step >= warm_up)
    return statistics.median(ours), statistics.median(theirs)


def one_call(name, mebibytes):
    instruction, call, *shares = COLLECTIVES[name]
    given, taken = ((mebibytes << 18) // share for share in shares)
    operand, result = np.ones(given, np.float32), np.ones(taken, np.float32)
    text = (
        f"ENTRY main {{\n x = f32[{given}] parameter(0)\n ROOT y = f32[{taken}] {instruction}\n}}"
    )
    return by_turns(text, lambda: call(operand, result), *(SHORT if mebibytes == 64 else LONG))


def small_calls():
    operand, result = np.ones(256, np.float32), np.ones(256, np.float32)

    def loop():
        for _ in range(ITERATIONS):
            COMM.Allreduce(operand, result)

    return [each / ITERATIONS for each in by_turns(LOOP, loop, *SHORT)]


rows = [[name, size, *one_call(name, size)] for name in COLLECTIVES for size in (1, 8, 64)]
report = {"sizes": rows, "loop": small_calls()}
if COMM.rank == 0:
    print(json.dumps(report))
