"""Log a clustering's scores and its report to a local MLflow store in the current directory."""

from pathlib import Path

import mlflow
import numpy as np

import gpu_clustval as cv

directory = Path(__file__).parent
report = cv.evaluate(np.load(directory / "digits.npy"), np.load(directory / "digits_labels.npy"))

mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run(run_name="digits"):
    mlflow.log_metrics(report.scores)
    mlflow.log_text(report.to_html(), "report.html")
