"""`make demo-islands`: three processes of `island.py` train through a folder. One is killed, and another joins."""

import argparse
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

MEMBER = Path(__file__).with_name("island.py")
FIRST, VICTIM, NEWCOMER = "ABC", "C", "D"


class Report(NamedTuple):
    seconds: float
    step: int
    loss: float


def train(folder: Path, steps: int) -> tuple[dict[str, list[Report]], dict[str, float]]:
    """Each member's reports, and the times of the events."""
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",  # Several processes cannot share an accelerator.
        "PJRT_NPROC": "1",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    lines, processes, reports, events, began = queue.SimpleQueue(), {}, {}, {}, time.monotonic()

    def listen(name: str) -> None:
        with processes[name] as process:
            for line in process.stdout:
                lines.put((name, line))
        lines.put((name, None))

    def start(name: str) -> None:
        command = [sys.executable, MEMBER, folder / "run", "--steps", str(steps)]
        processes[name], reports[name] = (
            subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True),
            [],
        )
        threading.Thread(target=listen, args=(name,), daemon=True).start()

    def note(event: str) -> None:
        events[event] = time.monotonic() - began
        print(f"{events[event]:4.0f} s  {event}", flush=True)

    print(f"Three members compile, and then take {steps:,} steps between them.", flush=True)
    try:
        for name in FIRST:
            start(name)
        ended = 0
        while ended < len(processes):
            name, line = lines.get()
            if line is None:
                ended += 1
                if processes[name].returncode and not (name == VICTIM and NEWCOMER in processes):
                    sys.exit(f"Member {name} failed.")
            elif found := re.match(r"step (\d+): held-out loss ([^\s,]+)", line):
                reports[name].append(
                    report := Report(time.monotonic() - began, int(found[1]), float(found[2]))
                )
                if name == NEWCOMER and len(reports[name]) == 1:
                    note(f"{name} joins at step {report.step:,}")
                if name == VICTIM and report.step >= steps // 4 and NEWCOMER not in processes:
                    processes[name].kill()
                    note(f"{name} is killed at step {report.step:,}")
                    start(NEWCOMER)
    finally:
        for process in processes.values():
            process.kill()
    return reports, events


def plot(reports: dict[str, list[Report]], events: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, own in reports.items():
        axes.plot([x.seconds for x in own], [x.loss for x in own], ".-", label=f"Member {name}")
    for event, seconds in events.items():
        axes.axvline(seconds, color="gray", linestyle=":")
        place = {"transform": axes.get_xaxis_transform(), "rotation": 90, "ha": "right", "va": "top"}
        axes.text(seconds, 0.97, event, color="dimgray", **place)
    axes.set(
        xlabel="Seconds", ylabel="Held-out loss, in nats a byte", title="One model, trained through a folder"
    )
    axes.set_yscale("log")
    axes.set_yticks(ticks := [1.5, 2, 3, 4, 6], map(str, ticks))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=120)


def main(steps: int, out: Path) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        reports, events = train(Path(folder), steps)
    for name, own in reports.items():
        first, last, end = own[0], own[-1], "killed" if name == VICTIM else "finished"
        print(
            f"{name}: loss {first.loss:.4f} at step {first.step:,}; {end} with {last.loss:.4f} at step {last.step:,}"
        )
    plot(reports, events, out)
    print(f"The plot is in {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="of all members together")
    parser.add_argument("--out", type=Path, default=Path("jaxgrad-islands.png"), help="the plot")
    main(**vars(parser.parse_args()))
