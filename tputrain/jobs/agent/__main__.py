import json
import sys
from pathlib import Path

from . import deletion, work

if __name__ == "__main__":
    job = json.loads(Path("job.json").read_text())
    if sys.argv[1] == "run":
        work.run(job)
    else:
        deletion.delete_tpu(job)
