"""Rerun a study, build its report, and refresh its tables in results/."""

import argparse
import shutil
import tomllib
from pathlib import Path

import pocketlm

HERE = Path(__file__).parent
TOKENIZERS = {"bytes": {"tokenizer": "byte"}, "sentencepiece": {"tokenizer": "sentencepiece"}}
# For each study, its files; for each file, its variants and what they override.
STUDIES = {
    "mixers": {"mixers": {"steps": {"steps": 200}, "time": {"time": 5}}},
    "dplr": {"dplr-against-attention": TOKENIZERS, "dplr-settings": TOKENIZERS},
    "ternary": {"ternary": {"steps": {}}},
    "h4": {"h4": {"steps": {}}},
    "trie": {"trie-schedules": {"time": {}}},
    "caps": {"caps": {"tokens": {}}},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=HERE / "record", help="where the runs go")
    arguments = parser.parse_args()
    names = []
    for file, variants in STUDIES[arguments.study].items():
        for variant, overrides in variants.items():
            names.append(f"{file}-{variant}")
            study = HERE / f"{file}.toml"
            title = tomllib.loads(study.read_text())["title"] + f" ({variant})" * (len(variants) > 1)
            pocketlm.compare(
                [study, arguments.data], arguments.out / names[-1], title=title, progress=True, **overrides
            )
    index = Path(pocketlm.report(arguments.out)["index"])
    for name in names:
        for ending in (".md", ".runs.csv"):
            shutil.copy(index.parent / "experiments" / f"{name}{ending}", HERE / "results")
    print(index)


if __name__ == "__main__":
    main()
