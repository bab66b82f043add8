"""The next 24 rows of a sensor's CSV, and how far to trust them.

python examples/forecast_a_sensor.py CSV OUT [SECONDS]
"""

import sys

import pocketlm

readings, out, *seconds = sys.argv[1:]
files = {"out": f"{out}/forecast.csv", "plot": f"{out}/test.png"}
result = pocketlm.task(
    "forecast", data=readings, ahead=24, time=float(*seconds or [30]), progress=True, **files
)
print(f"Error {result['ahead_mse']:.3f}, against {result['ahead_linear_mse']:.3f} for least squares.")
print(f"The next row, by {result['forecast_by']}:", result["forecast"][0])
