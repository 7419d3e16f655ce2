"""A worker that can be made to find several repeats waiting at once, however busy the machine is.

After a job of priority `CUE`, it waits for a writer to close the pipe `go` before it enters native
code. That then has no time limit, and how many jobs it hands back is written to the file `count`.
Both are in the directory that the first argument names.
"""

import runpy
import sys
from pathlib import Path

from offloadd.worker.dispatch import Dispatcher
from offloadd.worker.repeats import Repeating

CUE = 77
NEVER = 1 << 61


def gather_on_cue(directory):
    note, repeat, cued = Repeating.note, Dispatcher.repeat, False

    def note_cue(self, job, run_ns):
        nonlocal cued
        cued |= job.submit.priority == CUE
        note(self, job, run_ns)

    def repeat_gathered(self, *limits):
        nonlocal cued
        if not cued:
            return repeat(self, *limits)
        cued = False
        (directory / "go").read_bytes()
        while take_orders := self._shop.watch.wait_for_word(0):
            take_orders()
        outcome = repeat(self, 0, NEVER, NEVER)
        (directory / "count").write_text(str(len(self.running)))
        return outcome

    Repeating.note, Dispatcher.repeat = note_cue, repeat_gathered


if __name__ == "__main__":
    gather_on_cue(Path(sys.argv.pop(1)))
    runpy.run_module("offloadd.worker", run_name="__main__")
