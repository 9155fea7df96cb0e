"""Classifies images with a trained run. Usage: python use_model.py RUN IMAGE..."""

import sys

from fdgcli import Predictor

predictor = Predictor(sys.argv[1])  # It also takes bytes, PIL images and arrays, from any thread.
for answer in predictor(sys.argv[2:]):
    print(answer["error"] or f"{answer['classes'][0]} {answer['probabilities'][0]:.4f}")
