"""Trains on your own <domain>/<class>/<image> folder, by the command line and its JSON."""

import argparse
import json
import subprocess
import sys

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("target")
parser.add_argument("--backbone", default="resnet18")
parser.add_argument("--size", default="112")
options = parser.parse_args()


def fdg(*arguments: str) -> dict:
    return json.loads(subprocess.check_output([sys.executable, "-m", "fdgcli", *arguments, "--json"]))


dataset = fdg("augment", options.folder, "--size", options.size)["dataset"]
(run,) = fdg("train", dataset, "--backbone", options.backbone, "--recipe", "quick", "--target", options.target)["runs"]
print(json.dumps({key: run[key] for key in ("run", "val_accuracy", "target_accuracy")}))
