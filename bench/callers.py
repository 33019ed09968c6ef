"""Several threads call one loaded model without a pause. It speaks as engines.py does.

    callers.py ENGINE/THREADS STEM CALLERS

THREADS is the most that the engine may give one call.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from engines import Call, checked_call, memory


def latencies(call: Call, end: float) -> list[float]:
    moments = [time.perf_counter()]
    while moments[-1] < end:
        call()
        moments.append(time.perf_counter())
    return np.diff(moments).tolist()


def main() -> None:
    engine, threads = sys.argv[1].split("/")
    call, callers = checked_call(engine, sys.argv[2], int(threads)), int(sys.argv[3])
    with ThreadPoolExecutor(callers) as pool:
        for line in sys.stdin:
            start = time.perf_counter()
            runs = pool.map(latencies, [call] * callers, [start + float(line)] * callers)
            times = [seconds for run in runs for seconds in run]
            each = (time.perf_counter() - start) / len(times)
            print(json.dumps({"time": each, "memory": memory("VmHWM"), "latencies": times}), flush=True)


if __name__ == "__main__":
    main()
