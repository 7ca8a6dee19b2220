"""What the kit adds to importing Lightning, in fresh processes.

python benchmarks/import_time.py
"""

import subprocess
import sys
from statistics import median

SCRIPT = """
import time
marks = [time.perf_counter()]
import lightning
marks.append(time.perf_counter())
import lightning_gradkit as gk
marks.append(time.perf_counter())
[getattr(gk, name) for name in gk.__all__]
marks.append(time.perf_counter())
print(*(later - earlier for earlier, later in zip(marks, marks[1:])))
"""

runs = [subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() for _ in range(5)]
for place, name in enumerate(["import lightning", "import lightning_gradkit", "then every public name"]):
    print(f"{name:26}{median(float(run[place]) for run in runs):.4f} s")
