"""Stands in for sbatch, srun, squeue and scancel, by running each job at once on this machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

COMMANDS = ("sbatch", "srun", "squeue", "scancel")


def install(folder):
    folder.mkdir()
    for command in COMMANDS:
        (folder / command).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{folder}" {command} "$@"\n')
        (folder / command).chmod(0o755)


def sbatch(state, script):
    text = Path(script).read_text()
    (copy := state / "script").write_text(text)  # Slurm runs a copy too, and submitit moves the file at once.
    for task in range(int(re.search(r"--array=0-(\d+)", text)[1]) + 1):
        slurm = {"JOB_ID": 100 + task, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": task, "NTASKS": 1, "PROCID": 0, "LOCALID": 0}
        slurm |= {"JOB_NUM_NODES": 1, "NODEID": 0, "JOB_NODELIST": "localhost"}
        marker = state / f"7_{task}.queued"
        marker.touch()
        subprocess.Popen(
            ["sh", "-c", 'bash "$0"; rm "$1"', copy, marker],
            env=os.environ | {f"SLURM_{key}": str(value) for key, value in slurm.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    print("Submitted batch job 7")


if __name__ == "__main__":
    state, command, *arguments = Path(sys.argv[1]), *sys.argv[2:]
    if command == "sbatch":
        sbatch(state, arguments[-1])
    elif command == "srun":
        program = arguments[arguments.index("-u") - 1 :]
        os.execv(program[0], program)
    elif command == "squeue":
        print("\n".join(marker.stem for marker in state.glob("*.queued")))
