"""The tasks' figures, each from `pocketlm task` with default settings.

python benchmarks/tasks.py --mnist mnist/ --csv ETTh1.csv
"""

import argparse

from common import print_header, print_machine, print_row, run_pocketlm

FORECASTERS = [
    ("--mixer", "gamma", "--set", f"variant={name}") for name in ("baseline", "minimal", "enhanced")
]
FORECASTERS.append(("--mixer", "dplr"))


def task(*arguments):
    return run_pocketlm("task", *arguments, "--no-plot")


def report_accuracy(runs):
    print_header("`pocketlm task`", "Accuracy", "At 4x the length", "Chance", "Seconds")
    for arguments in runs:
        result = task(*arguments)
        longer = f"{result['accuracy_at_4x_length']:.2%}" if "accuracy_at_4x_length" in result else ""
        shown = " ".join(map(str, arguments)).partition(" --data")[0]
        print_row(
            f"`{shown}`",
            f"{result['accuracy']:.2%}",
            longer,
            f"{result['chance']:.1%}",
            f"{result['train_seconds']:.0f}",
        )


def report_forecasts(sources, seconds):
    print_header(
        "Mean squared error", "Gamma baseline", "minimal", "enhanced", "DPLR", "Repeat last", "Linear"
    )
    for name, source in sources.items():
        results = [task("forecast", *source, *model, "--time", seconds) for model in FORECASTERS]
        errors = [
            *(result["mse"] for result in results),
            results[0]["repeat_last_mse"],
            results[0]["linear_mse"],
        ]
        print_row(name, *(f"{error:.4f}" for error in errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", help="the folder of IDX files")
    parser.add_argument("--mnist-seconds", type=int, default=240)
    parser.add_argument("--csv")
    parser.add_argument("--seconds", type=int, default=15)
    arguments = parser.parse_args()
    print_machine()
    runs = [
        ("previous", "--mixer", "dplr", "--steps", 100, "--length", length, *shift)
        for length in (128, 512)
        for shift in ((), ("--set", "shift=none"))
    ]
    pairs = [
        ("selective-copying", "selective"),
        ("selective-copying", "dplr"),
        ("induction", "delta"),
        ("induction", "dplr"),
    ]
    runs += [(name, "--mixer", mixer, "--time", arguments.seconds) for name, mixer in pairs]
    if arguments.mnist:
        runs.append(
            (
                "permuted-mnist",
                "--mixer",
                "dplr",
                "--time",
                arguments.mnist_seconds,
                "--data",
                arguments.mnist,
            )
        )
    report_accuracy(runs)
    sources = {size: ("--size", size) for size in ("simple", "moderate", "long")}
    report_forecasts(
        sources | ({"CSV": ("--data", arguments.csv)} if arguments.csv else {}), arguments.seconds
    )


if __name__ == "__main__":
    main()
