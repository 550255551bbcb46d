"""Sample the applied models with NUTS, and cache the draws as netCDF.

python -m benchmarks.applied.fit --output-directory fits --seeds 301 302 [--models NAME ...]
"""

import argparse
from pathlib import Path

import xarray as xr

import truepost as tp

from . import ALL_MODELS

# Models that diverge at the default target_accept of 0.8.
TARGET_ACCEPT = {
    "eight_schools": 0.95,
    "seeds": 0.95,
    "surgical": 0.95,
    "radon_lkj": 0.9,
    "irt_2pl": 0.9,
    "volatility_100": 0.99,
    "gp_pois_regr": 0.99,
    "hsgp": 0.95,
    "media_mix": 0.9,
    "bambi_slopes": 0.9,
}


def load_fit(name: str, seed: int, output_directory: Path) -> xr.DataTree:
    """Return four chains of 1,000 draws, from `NAME-SEED.nc` if that file exists."""
    path = output_directory / f"{name}-{seed}.nc"
    if not path.exists():
        options = {"tune": 1000, "target_accept": TARGET_ACCEPT.get(name), "cores": 1}
        idata = tp.sample(ALL_MODELS[name](), seed=seed, progress=False, **options)
        output_directory.mkdir(parents=True, exist_ok=True)
        partial_path = path.with_suffix(".partial")
        idata.to_netcdf(partial_path, engine="h5netcdf")
        partial_path.replace(path)
    return xr.load_datatree(path, engine="h5netcdf")


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--models", nargs="+", choices=ALL_MODELS, default=ALL_MODELS, metavar="NAME"
    )
    parser.add_argument("--output-directory", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[301, 302])
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments(__doc__)
    for seed in arguments.seeds:
        for name in arguments.models:
            load_fit(name, seed, arguments.output_directory)
            print(f"{name}, seed {seed}", flush=True)


if __name__ == "__main__":
    main()
