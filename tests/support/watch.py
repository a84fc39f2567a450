"""watch.py --json FILE -- COMMAND: writes the kernel's count of the command's peak memory, and its time.

A child's peak starts from its parent's size, so a large process has to measure through this small one.
"""

import json
import os
import subprocess
import sys
import time

if __name__ == "__main__":
    started = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[4:]).pid, 0)
    with open(sys.argv[2], "w") as file:
        json.dump({"peak_bytes": usage.ru_maxrss * 1024, "seconds": time.monotonic() - started}, file)
    sys.exit(os.waitstatus_to_exitcode(status))
