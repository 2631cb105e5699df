"""Turn the study's runs into its tables and its plot.

python -m scripts.study.draw runs/study   # first puts these runs in the CSV files in docs/results
python -m scripts.study.draw              # from those files alone
"""

import json
import sys
from pathlib import Path

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.stats import sem, t

from scripts.study import design

RESULTS = Path(__file__).parents[2] / "docs/results"

_LABELS = ("setting", "arm", "tuning", "lr", "auxiliary_coef", "seed")
_PLOTTED = {
    "weak": ("self-train", "usual", "no-weights", "keep-rejected"),
    "half-taught": ("self-train", "uniform", "grpo", "cope"),
}


def gather(folder: Path) -> None:
    rows = [json.loads(path.read_text()) for path in sorted(folder.glob("*/*.json"))]
    points = [
        {"setting": row["setting"], "arm": row["arm"]} | point
        for row in rows
        for point in row.pop("curves", [])
        if not row["tuning"]
    ]
    runs = pl.DataFrame(rows, infer_schema_length=None)
    runs = runs.select(*_LABELS, pl.exclude(_LABELS).cast(float).round(4)).sort(_LABELS)
    for name, tuning in (("seeds", False), ("tuning", True)):
        _replace_settings(name, runs.filter(tuning=tuning).drop("tuning"))
    curves = pl.DataFrame(points, infer_schema_length=None).group_by("setting", "arm", "step").mean()
    _replace_settings("curves", curves.sort("setting", "arm", "step"), float_precision=3)


def _replace_settings(name: str, new: pl.DataFrame, float_precision: int | None = None) -> None:
    """The rows of settings that were not rerun stay."""
    path = RESULTS / f"{name}.csv"
    kept = pl.read_csv(path, infer_schema_length=None).join(new, on="setting", how="anti")
    rows = pl.concat([kept, new], how="diagonal_relaxed").sort("setting", maintain_order=True)
    rows.write_csv(path, float_precision=float_precision)


def paired(seeds: pl.DataFrame, arm: str, other: str, measure: str) -> str:
    """The mean difference in points, with its 95% t interval over seeds."""
    both = seeds.filter(arm=arm).join(seeds.filter(arm=other), on="seed")
    gaps = (100 * (both[measure] - both[f"{measure}_right"])).drop_nulls().to_numpy()
    margin = f" ± {t.ppf(0.975, len(gaps) - 1) * sem(gaps):.1f}" if len(gaps) > 1 else ""
    return f"{gaps.mean():+.1f}{margin}".replace("-", "−") if len(gaps) else ""


def print_tables(everything: pl.DataFrame) -> None:
    for (setting,), seeds in everything.partition_by("setting", as_dict=True).items():
        measures = [each.name for each in seeds.select(pl.exclude(*_LABELS, "cpu_seconds")) if each.count()]
        print(f"\n{setting}\n\n| arm | seeds | CPU s | {' | '.join(measures)} |")
        means = seeds.group_by("arm", maintain_order=True).agg(pl.len(), pl.mean("cpu_seconds", *measures))
        for arm, count, seconds, *shares in means.rows():
            cells = ("" if share is None else f"{100 * share:.1f}" for share in shares)
            print(f"| `{arm}` | {count} | {seconds or 0:.0f} | {' | '.join(cells)} |")
        for arm, other in design.COMPARISONS:
            if {arm, other} <= set(seeds["arm"]):
                gaps = (paired(seeds, arm, other, measure) for measure in measures)
                print(f"| `{arm}` − `{other}` | | | {' | '.join(gaps)} |")


def plot(curves: pl.DataFrame) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    colours = list(dict.fromkeys(arm for arms in _PLOTTED.values() for arm in arms))
    for axes, (setting, arms) in zip(figure.subplots(1, 2), _PLOTTED.items(), strict=True):
        for arm in arms:
            own = curves.filter(setting=setting, arm=arm)
            axes.plot(own["step"], own["success/change"], color=f"C{colours.index(arm)}", label=arm)
        axes.set_title(f"change while training, {setting} start", size=10)
        axes.set_xlabel("step")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend(frameon=False, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS / "helpdesk.png", dpi=90)


if __name__ == "__main__":
    if sys.argv[1:]:
        gather(Path(sys.argv[1]))
    print_tables(pl.read_csv(RESULTS / "seeds.csv", infer_schema_length=None))
    plot(pl.read_csv(RESULTS / "curves.csv", infer_schema_length=None))
